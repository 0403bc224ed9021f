#include "cli/labels.h"

#include <gtest/gtest.h>

namespace isograd::cli {
namespace {

TEST(Labeller, LabelsEachLineOnce) {
  Labeller labeller;
  EXPECT_EQ(labeller.add("[0] ", "a\n\nb"), "[0] a\n[0] \n[0] b");
  EXPECT_EQ(labeller.add("[0] ", "c\r"), "c\r");
  EXPECT_EQ(labeller.add("[0] ", "\n"), "\n");
  EXPECT_EQ(labeller.end_line(), "");
}

TEST(Labeller, RepeatsTheLabelWhenALineIsRedrawn) {
  Labeller labeller;
  EXPECT_EQ(labeller.add("[0] ", "\r1%\r2%\r"), "\r[0] 1%\r[0] 2%\r");
  EXPECT_EQ(labeller.add("[0] ", "3%"), "[0] 3%");
  EXPECT_EQ(labeller.end_line(), "\n");
}

TEST(Labeller, EndsAnotherWritersUnfinishedLine) {
  Labeller labeller;
  EXPECT_EQ(labeller.add("[0] ", "half"), "[0] half");
  EXPECT_EQ(labeller.add("[1] ", ""), "");
  EXPECT_EQ(labeller.add("[1] ", "whole\n"), "\n[1] whole\n");
  EXPECT_EQ(labeller.add("[0] ", "rest\n"), "[0] rest\n");
}

TEST(FinishedLength, StopsAtTheLineThatMayStillGrow) {
  EXPECT_EQ(finished_length(""), 0);
  EXPECT_EQ(finished_length("abc"), 0);
  EXPECT_EQ(finished_length("a\nb\nc"), 4);
  EXPECT_EQ(finished_length("a\r"), 0);
  EXPECT_EQ(finished_length("a\r\n"), 3);
  EXPECT_EQ(finished_length("\r1%\r2%"), 3);
}

}  // namespace
}  // namespace isograd::cli
