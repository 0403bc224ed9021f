#include "compat/generic_containers.h"

#include <ATen/core/jit_type.h>
#include <gtest/gtest.h>

#include <string>

namespace isograd::testing {
namespace {

TEST(GenericList, HasTheTypeThatItWasDeclaredWith) {
  const GenericList ints(c10::IntType::get());
  const GenericList anything(c10::AnyType::get());
  ints.push_back(c10::IValue(3));
  anything.push_back(c10::IValue(3));
  EXPECT_TRUE(c10::IValue(ints).isIntList());
  EXPECT_FALSE(c10::IValue(anything).isIntList());
}

TEST(GenericDict, KeepsTheOrderOfInsertion) {
  const GenericDict dict(c10::StringType::get(), c10::IntType::get());
  for (const char* key : {"c", "a", "d", "b"}) {
    dict.insert_or_assign(c10::IValue(key), c10::IValue(0));
  }
  std::string keys;
  for (const auto& item : dict) {
    keys += item.key().toStringRef();
  }
  EXPECT_EQ(keys, "cadb");
}

}  // namespace
}  // namespace isograd::testing
