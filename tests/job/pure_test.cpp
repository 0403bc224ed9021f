// The parts of a job that need no other process: its placement, and the search for deadlocks.

#include <sys/socket.h>

#include <array>

#include "base/descriptor.h"
#include "base/environment.h"
#include "base/text.h"
#include "job/deadlock.h"
#include "job/placement.h"
#include "support/ranks.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Optional;
using ::testing::StartsWith;

/// "1/4 /path", or "1/4 host:port" with " by launcher" or " here" if another than rank 0 may serve.
std::string place(const Variables& variables, const std::string& address = "",
                  std::optional<int> rank = {}, std::optional<int> size = {}) {
  const ScopedEnvironment environment(variables);
  const Placement placement = find_placement(address, rank, size);
  std::string result = text(placement.rank, "/", placement.size);
  if (const auto* tcp = std::get_if<TcpRendezvous>(&placement.rendezvous)) {
    result += text(" ", tcp->host, ":", tcp->port, tcp->served_by_launcher ? " by launcher" : "");
    result += tcp->served_here.value_or(false) ? " here" : "";
  } else if (const auto* file = std::get_if<FileRendezvous>(&placement.rendezvous)) {
    result += " " + file->path;
  }
  return result;
}

/// `changes` win. An empty value unsets a variable.
Variables with(const Variables& base, Variables changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

const Variables kMaster{{"MASTER_ADDR", "head"}, {"MASTER_PORT", "1234"}};
const Variables kByHand = with(kMaster, {{"RANK", "1"}, {"WORLD_SIZE", "4"}});
const Variables kOpenMpi{{"OMPI_COMM_WORLD_RANK", "2"},
                         {"OMPI_COMM_WORLD_SIZE", "3"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                         {"PMIX_NAMESPACE", "77"}};
const Variables kMpich{{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "1"}};
const Variables kBatch{{"SLURM_JOB_ID", "100"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}};
const Variables kSrun = with(kBatch, {{"SLURM_PROCID", "5"},
                                      {"SLURM_STEP_ID", "2"},
                                      {"SLURM_STEP_NUM_TASKS", "6"},
                                      {"SLURM_STEP_NUM_NODES", "2"},
                                      {"SLURM_STEP_NODELIST", "gpu[07-08]"}});

TEST(Placement, WithoutALauncherIsAWorldOfOne) {
  EXPECT_EQ(place({}), "0/1");
  EXPECT_EQ(place(kBatch), "0/1");
  EXPECT_EQ(place({{"RANK", "0"}, {"WORLD_SIZE", "1"}}), "0/1");
}

TEST(Placement, FollowsTorchrunsVariables) {
  EXPECT_EQ(place(kByHand), "1/4 head:1234");
  EXPECT_EQ(place(kByHand, "env://"), "1/4 head:1234");
  EXPECT_EQ(place(with(kByHand, {{"LOCAL_WORLD_SIZE", "4"}})), "1/4 127.0.0.1:1234");
  EXPECT_EQ(place(with(kByHand, {{"TORCHELASTIC_USE_AGENT_STORE", "True"}})),
            "1/4 head:1234 by launcher");
}

TEST(Placement, GivesEachMpiJobOfOneHostItsOwnFile) {
  EXPECT_THAT(place(kOpenMpi), StartsWith("2/3 /tmp/isograd-"));
  EXPECT_NE(place(kOpenMpi), place(with(kOpenMpi, {{"PMIX_NAMESPACE", "78"}})));
  EXPECT_EQ(place(with(kOpenMpi, with(kMaster, {{"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}}))),
            "2/3 head:1234");

  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const std::array owners{Descriptor(ends[0]), Descriptor(ends[1])};
  EXPECT_THAT(place(with(kMpich, {{"MPI_LOCALNRANKS", "2"}, {"PMI_FD", text(ends[0])}})),
              StartsWith("1/2 /tmp/isograd-"));
  EXPECT_EQ(place(with(kMpich, kMaster)), "1/2 head:1234");
}

TEST(Placement, DerivesAnAddressFromASlurmStep) {
  EXPECT_EQ(place(kSrun), "5/6 gpu07:26102");
  EXPECT_EQ(place(with(kSrun, {{"SLURM_STEP_ID", "3"}})), "5/6 gpu07:26103");
  EXPECT_EQ(place(with(kSrun, {{"MASTER_PORT", "9"}})), "5/6 gpu07:9");
  EXPECT_EQ(place(with(kSrun, {{"PMI_RANK", "5"}, {"PMI_SIZE", "6"}})), "5/6 gpu07:26102");
  EXPECT_THAT(place(with(kSrun, {{"SLURM_STEP_NUM_NODES", "1"}})), StartsWith("5/6 /tmp/isograd-"));
}

// The values in the next two tests are those of Slurm 22.05.8.
Variables slurm_task(int rank, const char* node, int local_rank) {
  return {{"SLURM_JOB_ID", "3"},
          {"SLURM_NTASKS", "3"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_STEP_NODELIST", "node[09-10]"},
          {"SLURM_STEP_NUM_NODES", "2"},
          {"SLURM_STEP_NUM_TASKS", "3"},
          {"SLURM_PROCID", text(rank)},
          {"SLURMD_NODENAME", node},
          {"SLURM_LOCALID", text(local_rank)}};
}

TEST(Placement, TheFirstTaskOfAStepsFirstNodeServesTheStore) {
  EXPECT_EQ(place(slurm_task(0, "node09", 0)), "0/3 node09:20183 here");
  EXPECT_EQ(place(slurm_task(1, "node09", 1)), "1/3 node09:20183");
  EXPECT_EQ(place(slurm_task(2, "node10", 0)), "2/3 node09:20183");
  // srun -m arbitrary -w node10,node09,node10
  EXPECT_EQ(place(slurm_task(0, "node10", 0)), "0/3 node09:20183");
  EXPECT_EQ(place(slurm_task(1, "node09", 0)), "1/3 node09:20183 here");
  EXPECT_EQ(place(with(slurm_task(1, "node09", 0), {{"MASTER_ADDR", "node10"}})),
            "1/3 node10:20183");
}

TEST(Placement, AStepOfOneTaskLeavesTheRanksToWhatItStarts) {
  const Variables step = with(slurm_task(0, "node09", 0), {{"SLURM_STEP_NODELIST", "node09"},
                                                           {"SLURM_STEP_NUM_NODES", "1"},
                                                           {"SLURM_STEP_NUM_TASKS", "1"}});
  // The shell of salloc, and the proxy of MPICH's mpirun.
  EXPECT_EQ(place(with(step, {{"SLURM_STEP_ID", "4294967290"}})), "0/1");
  EXPECT_EQ(place(with(step, with(kMpich, kMaster))), "1/2 head:1234");
}

TEST(Placement, AnInnerLauncherAndThenTheArgumentsWin) {
  EXPECT_EQ(place(with(kSrun, kByHand)), "1/4 head:1234");
  EXPECT_THAT(place(with(kSrun, kOpenMpi)), StartsWith("2/3 "));
  EXPECT_EQ(place(with(kSrun, with(kMpich, kMaster))), "1/2 head:1234");
  EXPECT_EQ(place(kByHand, "tcp://[::1]:80"), "1/4 ::1:80");
  EXPECT_EQ(place(with(kByHand, {{"MASTER_ADDR", "[fd00::1]"}})), "1/4 fd00::1:1234");
  EXPECT_EQ(place(kByHand, "file:///a/b", 0, 2), "0/2 /a/b");
  EXPECT_EQ(place(kMaster, "", 2, 3), "2/3 head:1234");
}

TEST(Placement, FollowsFluxAndMvapich) {
  const Variables flux{{"FLUX_TASK_RANK", "1"}, {"FLUX_JOB_SIZE", "2"}, {"FLUX_JOB_NNODES", "1"},
                       {"FLUX_JOB_ID", "f2a"},  {"PMI_RANK", "1"},      {"PMI_SIZE", "2"}};
  EXPECT_THAT(place(flux), StartsWith("1/2 /tmp/isograd-"));
  EXPECT_EQ(place(with(with(kSrun, flux), with(kMaster, {{"FLUX_JOB_NNODES", "2"}}))),
            "1/2 head:1234");
  EXPECT_EQ(place(with(kMaster, {{"MV2_COMM_WORLD_RANK", "2"}, {"MV2_COMM_WORLD_SIZE", "3"}})),
            "2/3 head:1234");
}

TEST(Placement, ALauncherThatGivesNoSizeIsRefused) {
  const Variables one_task = with(kSrun, {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}});
  for (const char* name : {"PMIX_RANK", "PALS_RANKID"}) {
    for (const Variables& around : {Variables(), kBatch, one_task}) {
      EXPECT_THAT(error_of<UsageError>([&] { place(with(around, {{name, "1"}})); }),
                  HasSubstr(text("Set RANK=$", name)));
    }
    EXPECT_EQ(place(with(kByHand, {{name, "1"}})), "1/4 head:1234");
    EXPECT_EQ(place({{name, "1"}, {"RANK", "0"}, {"WORLD_SIZE", "1"}}), "0/1");
    EXPECT_EQ(place(with(kSrun, {{name, "5"}})), "5/6 gpu07:26102");
    const Warnings warnings;
    EXPECT_EQ(place({{name, "0"}}), "0/1");
    EXPECT_THAT(warnings.lines(), ::testing::ElementsAre(HasSubstr("runs alone")));
  }
}

TEST(Placement, TasksInContainersDoNotCountOnSharingTmp) {
  EXPECT_EQ(place(with(kSrun, {{"SLURM_STEP_NUM_NODES", "1"}, {"APPTAINER_CONTAINER", "a.sif"}})),
            "5/6 127.0.0.1:26102");
}

TEST(Placement, DoesNotSeeTheVariablesThatItHasExported) {
  const auto after_export = [](Variables variables, const Variables& wanted) {
    const ScopedEnvironment environment(variables);
    for (const auto& [name, value] : changes_to_export({wanted.begin(), wanted.end()})) {
      variables[name] = value.value_or("");
    }
    return variables;
  };
  const Variables wanted{
      {"RANK", "5"}, {"WORLD_SIZE", "6"}, {"MASTER_ADDR", "10.0.0.1"}, {"MASTER_PORT", "77"}};
  const Variables exported = after_export(with(kSrun, {{"MASTER_PORT", "9"}}), wanted);
  EXPECT_EQ(exported.at("RANK"), "5");
  EXPECT_EQ(exported.at("MASTER_PORT"), "9");
  EXPECT_EQ(place(exported), "5/6 gpu07:9");
  EXPECT_EQ(after_export(exported, {}).at("RANK"), "");
  EXPECT_EQ(place(after_export({}, wanted)), "0/1");
  // A launcher that the rank starts gives one of its own ranks the same numbers.
  EXPECT_EQ(place(with(after_export(kSrun, wanted), kMaster)), "5/6 head:1234");
}

TEST(Placement, TakesTheLocalRankOnlyFromTheLauncherOfTheJob) {
  const auto local = [](const Variables& variables, int rank, int size) {
    const ScopedEnvironment environment(variables);
    return local_rank_from_launcher(rank, size);
  };
  EXPECT_EQ(local(with(kByHand, {{"LOCAL_RANK", "3"}}), 1, 4), 3);
  EXPECT_EQ(local(with(kSrun, {{"SLURM_LOCALID", "2"}}), 5, 6), 2);
  EXPECT_EQ(local(with(kSrun, {{"SLURM_LOCALID", "2"}}), 0, 2), std::nullopt);
  EXPECT_EQ(local(with(kByHand, {{"LOCAL_RANK", "-1"}}), 1, 4), std::nullopt);
  EXPECT_EQ(local({{"RANK", "1"}}, 1, 4), std::nullopt);
}

TEST(Placement, AMalformedOrMissingVariableIsNamed) {
  const std::vector<std::pair<Variables, std::vector<const char*>>> needs{
      {kByHand, {"RANK", "WORLD_SIZE", "MASTER_PORT"}},
      {kOpenMpi, {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}},
      {with(kMpich, kMaster), {"PMI_RANK", "PMI_SIZE"}},
      {kSrun, {"SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID"}}};
  const auto expect_named = [](const Variables& base, const char* name, const char* value) {
    EXPECT_THAT(error_of<UsageError>([&] { place(with(base, {{name, value}})); }),
                StartsWith(text(name, " is")))
        << "with the value '" << value << "'";
  };
  for (const auto& [base, names] : needs) {
    for (const char* name : names) {
      for (const char* value : {"", "-1", "2x", "1.0", "99999999999"}) {
        expect_named(base, name, value);
      }
    }
  }
  expect_named(kByHand, "RANK", "4");
  expect_named(kByHand, "MASTER_ADDR", "");
  expect_named(kByHand, "LOCAL_WORLD_SIZE", "all");
  expect_named(kMpich, "MASTER_ADDR", "");
  // What MPICH 4.0.2 sets under -pmi-port.
  expect_named({{"PMI_ID", "1"}, {"PMI_PORT", "node09:38981"}, {"MPI_LOCALNRANKS", "2"}},
               "PMI_RANK", "");
  expect_named(kSrun, "SLURM_STEP_NUM_TASKS", "0");
  expect_named(kSrun, "SLURM_STEP_NODELIST", "gpu[");
  for (const char* stray : {"MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}) {
    EXPECT_THAT(error_of<UsageError>([&] { place({{stray, "1"}}); }), HasSubstr(stray));
  }
}

TEST(Placement, BadArgumentsAreRefused) {
  for (const char* address : {"head:1", "tcp://head", "tcp://:1", "tcp://head:0", "file:///a/"}) {
    EXPECT_THAT(error_of<UsageError>([&] { place(kByHand, address); }), HasSubstr(address));
  }
  EXPECT_THAT(error_of<UsageError>([] { place({}, "env://"); }), HasSubstr("RANK"));
  EXPECT_THAT(error_of<UsageError>([] { place(kByHand, "", 1); }), HasSubstr("both"));
  EXPECT_THAT(error_of<UsageError>([] { place(kByHand, "", 2, 2); }), StartsWith("rank is"));
}

TEST(Placement, FindsTheFirstHostOfANodeList) {
  EXPECT_EQ(first_host("solo"), "solo");
  EXPECT_EQ(first_host("a1,b[1-2]"), "a1");
  EXPECT_EQ(first_host("gpu[007-012,020]-ib,login"), "gpu007-ib");
  EXPECT_EQ(first_host("r[2,4]n[10-11]"), "r2n10");
  for (const char* malformed : {",a", "a[]", "a[1", "a[x]"}) {
    EXPECT_THROW(first_host(malformed), UsageError) << malformed;
  }
}

/// In its `count`th call on `comm`, after the `others` on other communicators.
BlockedThread in_call(const std::string& comm, std::vector<int> ranks, std::uint64_t count,
                      const std::map<std::string, std::uint64_t>& others) {
  BlockedThread blocked_thread{
      {text(comm, count), comm, std::move(ranks), Counted::Collectives, count}};
  blocked_thread.progress[comm].collectives = count;
  for (const auto& [name, calls] : others) {
    blocked_thread.progress[name].collectives = calls;
  }
  return blocked_thread;
}

TEST(Deadlock, ACycleIsNamedWithoutTheRanksThatLeadToIt) {
  const std::map<int, BlockedThread> blocked{{0, in_call("c", {0, 1}, 1, {})},
                                             {1, in_call("a", {1, 2}, 3, {{"b", 0}, {"c", 0}})},
                                             {2, in_call("b", {1, 2}, 1, {{"a", 2}})}};
  EXPECT_THAT(find_deadlock(blocked, 0),
              Optional(HasSubstr(": rank 1 is in a3; rank 2 is in b1.")));
}

TEST(Deadlock, NeedsEveryRankOfTheCycleToBeBehind) {
  const BlockedThread first = in_call("a", {0, 1, 2}, 3, {{"b", 0}});
  EXPECT_FALSE(find_deadlock({{0, first}, {1, first}}, 0));
  EXPECT_FALSE(find_deadlock({{0, first}, {1, in_call("b", {0, 1}, 1, {{"a", 3}})}}, 0));
  // Another thread of rank 1 uses communicator a.
  EXPECT_FALSE(find_deadlock({{0, first}, {1, in_call("b", {0, 1}, 1, {})}}, 0));
}

TEST(Deadlock, AReceiveIsStuckOnlyIfNoMessageIsOnItsWay) {
  const auto receiving = [](int from, std::uint64_t sent) {
    return BlockedThread{{"recv", "a", {from}, Counted::Sends, 2},
                         {{"a", {.sends = {{from, sent}}}}}};
  };
  EXPECT_TRUE(find_deadlock({{0, receiving(1, 1)}, {1, receiving(0, 1)}}, 0));
  EXPECT_FALSE(find_deadlock({{0, receiving(1, 2)}, {1, receiving(0, 1)}}, 0));
}

}  // namespace
}  // namespace isograd::testing
