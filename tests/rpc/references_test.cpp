#include <ATen/ATen.h>

#include <atomic>
#include <mutex>
#include <random>
#include <thread>

#include "rpc/workers.h"

namespace isograd::testing {
namespace {

using rpc::rpc_async;
using rpc::rpc_sync;
using ::testing::HasSubstr;

std::atomic<int> alive{0};

/// A value that cannot be sent, and that counts its live instances.
struct Counted {
  explicit Counted(int number) : number(number) { ++alive; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --alive; }
  const int number;
};

using Ref = rpc::RRef<std::shared_ptr<Counted>>;
/// A reference, and the number that it must lead to.
using Item = std::pair<Ref, int>;

class Shelf {
 public:
  void put(Item item) {
    const std::scoped_lock lock(mutex_);
    items_.push_back(std::move(item));
  }
  std::optional<Item> pick(std::size_t choice, bool remove) {
    const std::scoped_lock lock(mutex_);
    if (items_.empty()) {
      return std::nullopt;
    }
    std::swap(items_[choice % items_.size()], items_.back());
    Item item = items_.back();
    if (remove) {
      items_.pop_back();
    }
    return item;
  }
  void clear() {
    while (pick(0, true)) {
    }
  }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
};

Shelf shelf;

void prepare() {
  rpc::register_function("make", [](int number, int pause) {
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    return std::make_shared<Counted>(number);
  });
  rpc::register_function("read", [](const Ref& ref) { return ref.local_value()->number; });
  rpc::register_function("put", [](Item item) { shelf.put(std::move(item)); });
  rpc::register_function("pick",
                         [](int choice, bool remove) { return shelf.pick(choice, remove); });
  rpc::register_function("clear", [] { shelf.clear(); });
  rpc::register_function("alive", [] { return alive.load(); });
  rpc::register_function("own_late", [] {
    std::this_thread::sleep_for(100ms);
    return Ref(std::make_shared<Counted>(0));
  });
}

Ref make_on(int owner, int number, int pause = 0) {
  return rpc::remote<std::shared_ptr<Counted>>(owner, "make", number, pause);
}

int read(const Ref& ref) {
  return rpc_sync<int>(ref.owner(), "read", ref);
}

TEST(References, GiveTheOwnerTheValueAndTheOthersACopy) {
  run_caller({{2}}, [] {
    const at::Tensor ones = at::ones(3);
    const auto sum = rpc::remote<at::Tensor>(1, "add", ones, ones);
    EXPECT_EQ(sum.owner().name, "w1");
    EXPECT_FALSE(sum.is_owner());
    sum.to_here().zero_();
    EXPECT_TRUE(sum.to_here().equal(2 * ones));
    EXPECT_THAT(error_of<UsageError>([&] { return sum.local_value(); }), HasSubstr("\"w1\""));

    const rpc::RRef own(ones);
    EXPECT_TRUE(rpc_sync<rpc::RRef<at::Tensor>>(1, "echo", own).to_here().is_same(ones));
    EXPECT_TRUE(rpc::remote<at::Tensor>(0, "add", ones, ones).local_value().equal(2 * ones));

    const auto failed = rpc::remote<at::Tensor>(1, "add", ones, at::ones(2));
    EXPECT_THAT(error_of<rpc::RemoteError>([&] { return failed.to_here(); }),
                HasSubstr("must match the size"));
    for (const int owner : {0, 1}) {
      error_of<TimeoutError>([&] { return rpc::remote<void*>(owner, "sleep", 300).to_here(20ms); });
    }
  });
}

TEST(References, LiveUntilTheLastHolderLetsGo) {
  run_caller({{3}, {}, prepare}, [] {
    rpc_sync(2, "put", Item{make_on(1, 7, 50'000), 7});
    // Rank 0 has dropped its own, perhaps before the value was made.
    EXPECT_TRUE(become_empty({0}));
    EXPECT_EQ(read(rpc_sync<Item>(2, "pick", 0, false).first), 7);
    EXPECT_EQ(rpc_sync<int>(1, "alive"), 1);
    rpc_sync(2, "clear");
    EXPECT_TRUE(eventually([] { return rpc_sync<int>(1, "alive") == 0; }));
    EXPECT_TRUE(become_empty({0, 1, 2}));
  });
}

TEST(References, InAnAnswerThatCameTooLateAreFreed) {
  run_caller({{2}, {}, prepare}, [] {
    error_of<TimeoutError>([] { rpc_sync({1, 1ms}, "own_late"); });
    rpc_sync(1, "sleep", 200);
    EXPECT_TRUE(become_empty({0, 1}));
  });
}

TEST(References, OutliveTheWorkerThatPassedThemOnAndDieWithTheirHolder) {
  run_caller({{.size = 3, .killed = {2}}, {}, prepare}, [] {
    rpc_sync(2, "put", Item{make_on(1, 7), 7});
    EXPECT_TRUE(become_empty({0}));
    const Ref passed = rpc_sync<Item>(2, "pick", 0, true).first;
    EXPECT_TRUE(become_empty({2}));
    rpc_sync(2, "put", Item{make_on(1, 8), 8});
    const Ref orphan = make_on(2, 9);
    EXPECT_TRUE(eventually([] { return rpc_sync<int>(1, "alive") == 2; }));

    error_of<PeerError>([] { rpc_sync(2, "die"); });
    EXPECT_TRUE(eventually([] { return rpc_sync<int>(1, "alive") == 1; }));
    EXPECT_EQ(read(passed), 7);
    EXPECT_THAT(error_of<PeerError>([&] { return orphan.to_here(); }), HasSubstr("\"w2\""));
  });
}

TEST(References, AreFreedByShutdownAndRefusedAfterIt) {
  run_ranks({2}, [](const Group& world) {
    prepare();
    rpc::init_rpc(name_of(world.rank()), world);
    const Ref old = make_on(1 - world.rank(), 7);
    rpc::shutdown();
    EXPECT_EQ(alive, 0);
    rpc::init_rpc(name_of(world.rank()), world);
    EXPECT_THAT(error_of<UsageError>([&] { rpc_sync(0, "read", old); }), HasSubstr("before shut"));
    rpc::shutdown();
  });
}

class PassedAroundAtRandom : public ::testing::TestWithParam<int> {};

TEST_P(PassedAroundAtRandom, ReferencesStayRightAndNoneIsLeft) {
  run_workers({{4}, {.num_worker_threads = 4}, prepare}, [](const Group& world) {
    std::mt19937 random((GetParam() * 4) + world.rank());
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    std::vector<rpc::Future<>> pending;
    for (int step = 0; step < 1500; ++step) {
      const int number = (step * 4) + world.rank();
      const int other = below(4);
      const int action = below(8);
      if (action < 2) {
        shelf.put({action == 0 ? make_on(other, number, below(2000))
                               : Ref(std::make_shared<Counted>(number)),
                   number});
      } else if (action == 2) {
        using Pick = rpc::Future<std::optional<Item>>;
        pending.push_back(rpc_async<std::optional<Item>>(other, "pick", below(99), below(2) == 0)
                              .then([](const Pick& pick) {
                                if (const auto item = pick.wait()) {
                                  shelf.put(*item);
                                }
                              }));
      } else if (const auto item = shelf.pick(random(), action > 4); item && action < 6) {
        pending.push_back(rpc_async(other, "put", *item));
      } else if (item) {
        EXPECT_EQ(read(item->first), item->second);
      }
    }
    std::ranges::for_each(pending, &rpc::Future<>::wait);
    world.barrier();
    EXPECT_GT(alive, 0);
    world.barrier();
    shelf.clear();
    world.barrier();
    EXPECT_TRUE(become_empty({0, 1, 2, 3}));
    EXPECT_TRUE(eventually([] { return alive == 0; }));
  });
}

INSTANTIATE_TEST_SUITE_P(Rpc, PassedAroundAtRandom, ::testing::Range(0, 4));

}  // namespace
}  // namespace isograd::testing
