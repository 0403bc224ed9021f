// The state machine, with real backward passes and participants that only keep a log.

#include "gradients/step.h"

#include <ATen/ATen.h>

#include "compat/autograd.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

struct LoggingParticipant final : StepParticipant {
  LoggingParticipant(std::string name, std::string& log)
      : StepParticipant(nullptr), name(std::move(name)), log(log) {}

  void note(const std::string& event) {
    log += name + "." + event + " ";
    if (event == fails_in) {
      throw StepAbortedError(event);
    }
  }
  void prepare() override { note("prepare"); }
  void begin_pass() override { note("begin_pass"); }
  void begin_sync(Attendance /*attendance*/) override { note("begin_sync"); }
  void end_pass() override { note("end_pass"); }
  bool commit(Attendance attendance) override {
    EXPECT_EQ(phase(), StepPhase::Committing);
    note("commit");
    return attendance == Attendance::Running;
  }
  void announce_abort() noexcept override { log += name + ".abort "; }
  void discard(Clearing /*clearing*/) override { note("discard"); }
  [[nodiscard]] bool trains_on_device() const override { return on_device; }
  [[nodiscard]] bool lacks_ranks() const override { return false; }

  const std::string name;
  std::string& log;
  std::string fails_in;
  bool on_device = false;
};

struct TwoParticipants {
  explicit TwoParticipants(Step::Trigger trigger) : step(std::make_shared<Step>(trigger)) {
    step->add(a);
    step->add(b);
  }

  /// Runs a pass that reaches the participants in the given order, and then `last`.
  void backward(
      const std::vector<StepParticipant*>& reached,
      const std::function<void()>& last = [] {}) const {
    const at::Tensor loss = at::ones({}).requires_grad_() * 2;
    before_node(loss, [&] {
      for (StepParticipant* participant : reached) {
        step->enter_pass(*participant, PassKind::Sync);
      }
      last();
    });
    loss.backward();
  }
  void throwing_backward(const std::vector<StepParticipant*>& reached) const {
    EXPECT_ANY_THROW(backward(reached, [] { throw std::runtime_error("in backward"); }));
  }
  std::string take_log() { return std::exchange(log, {}); }

  std::string log;
  const std::shared_ptr<Step> step;
  const std::shared_ptr<LoggingParticipant> a = std::make_shared<LoggingParticipant>("a", log);
  const std::shared_ptr<LoggingParticipant> b = std::make_shared<LoggingParticipant>("b", log);
};

void with_step(Step::Trigger trigger, const std::function<void(TwoParticipants&)>& body) {
  fork_ranks({.size = 1}, [&](int) {
    TwoParticipants both(trigger);
    body(both);
    EXPECT_EQ(both.a->phase(), StepPhase::Idle);
  });
}

TEST(Step, CommitsThoseReachedInTheOrderInWhichTheyWereAdded) {
  with_step(Step::Trigger::EndOfBackward, [](TwoParticipants& t) {
    t.backward({t.b.get(), t.a.get(), t.b.get()},
               [&] { EXPECT_EQ(t.a->phase(), StepPhase::SyncPass); });
    EXPECT_EQ(t.take_log(),
              "b.prepare b.begin_pass b.begin_sync a.prepare a.begin_pass a.begin_sync "
              "a.end_pass a.commit b.end_pass b.commit ");
    t.backward({t.b.get()});
    EXPECT_EQ(t.take_log(), "b.prepare b.begin_pass b.begin_sync b.end_pass b.commit ");
  });
}

TEST(Step, ALocalPassCommitsNothing) {
  with_step(Step::Trigger::EndOfBackward, [](TwoParticipants& t) {
    t.a->set_sync(false);
    t.backward({t.a.get()}, [&] { EXPECT_EQ(t.a->phase(), StepPhase::LocalPass); });
    EXPECT_EQ(t.take_log(), "a.prepare a.begin_pass a.end_pass ");
    EXPECT_FALSE(Step::commit(*t.a, Attendance::Joined));
    EXPECT_EQ(t.take_log(), "a.prepare a.begin_sync a.commit ");
  });
}

TEST(Step, AFailedPassAbortsEachOfItsParticipantsOnceAndNoOthers) {
  with_step(Step::Trigger::EndOfBackward, [](TwoParticipants& t) {
    const TwoParticipants others(Step::Trigger::EndOfBackward);
    t.throwing_backward({t.b.get()});
    EXPECT_EQ(t.take_log(),
              "b.prepare b.begin_pass b.begin_sync a.abort a.discard b.abort b.discard ");
    EXPECT_EQ(others.log, "");
  });
}

TEST(Step, AFailedCommitAbortsTheOthers) {
  with_step(Step::Trigger::EndOfBackward, [](TwoParticipants& t) {
    t.a->fails_in = "commit";
    EXPECT_THROW(t.backward({t.a.get(), t.b.get()}, [&] { t.take_log(); }), StepAbortedError);
    EXPECT_EQ(t.take_log(), "a.end_pass a.commit a.discard b.abort b.discard ");
  });
}

TEST(Step, AFailureAtTheEndOfThePassAbortsAll) {
  with_step(Step::Trigger::EndOfBackward, [](TwoParticipants& t) {
    t.a->fails_in = "end_pass";
    EXPECT_THROW(t.backward({t.a.get()}, [&] { t.take_log(); }), StepAbortedError);
    EXPECT_EQ(t.take_log(), "a.end_pass a.abort a.discard b.abort b.discard ");
  });
}

TEST(Step, OnRequestWaitsForTheCommitEvenAfterAFailure) {
  with_step(Step::Trigger::Request, [](TwoParticipants& t) {
    t.backward({t.a.get()});
    EXPECT_EQ(t.a->phase(), StepPhase::AwaitingCommit);
    t.take_log();
    t.throwing_backward({t.a.get()});
    EXPECT_EQ(t.a->phase(), StepPhase::AwaitingCommit);
    t.step->commit_all();
    EXPECT_EQ(t.take_log(), "a.prepare a.begin_pass a.commit b.prepare b.begin_sync b.commit ");
  });
}

TEST(Step, ARetiredParticipantTakesNoPart) {
  with_step(Step::Trigger::EndOfBackward, [](TwoParticipants& t) {
    Step::retire(*t.b);
    t.step->abort_all();
    EXPECT_EQ(t.take_log(), "a.abort a.discard ");
    EXPECT_EQ(t.b->phase(), StepPhase::Retired);
  });
}

TEST(Step, OnlyTheFirstOnADeviceMayLaunchEarly) {
  with_step(Step::Trigger::Request, [](TwoParticipants& t) {
    t.b->on_device = true;
    EXPECT_TRUE(t.step->may_launch_early(*t.b));
    t.a->on_device = true;
    EXPECT_TRUE(t.step->may_launch_early(*t.a));
    EXPECT_FALSE(t.step->may_launch_early(*t.b));

    const auto wrapper = std::make_shared<LoggingParticipant>("wrapper", t.log);
    wrapper->on_device = true;
    Step::automatic()->add(wrapper);
    EXPECT_FALSE(t.step->may_launch_early(*t.a));
    EXPECT_TRUE(Step::automatic()->may_launch_early(*wrapper));
  });
}

}  // namespace
}  // namespace isograd::testing
