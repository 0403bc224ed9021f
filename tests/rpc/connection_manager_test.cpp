// Connection managers of one process stand in for workers, over Unix sockets and loopback TCP.

#include "rpc/connection_manager.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <mutex>
#include <random>

#include "base/network.h"
#include "rpc/bytes.h"
#include "rpc/handshake.h"
#include "rpc/workers.h"

namespace isograd::rpc {
namespace {

using testing::eventually;
using ::testing::HasSubstr;

struct FakeWorker {
  void serve() {
    connections.serve({.frame =
                           [this](int /*from*/, const Frame& frame) {
                             std::string bytes = frame.head;
                             for (const Blob& blob : frame.blobs) {
                               bytes.append(static_cast<const char*>(blob.data.get()), blob.size);
                             }
                             const std::scoped_lock lock(mutex);
                             frames.push_back(bytes);
                           },
                       .lost =
                           [this](int /*worker*/, const std::string& cause) {
                             const std::scoped_lock lock(mutex);
                             loss = cause;
                           },
                       .tick = [] {}});
  }
  std::vector<std::string> received() {
    const std::scoped_lock lock(mutex);
    return frames;
  }
  std::string lost() {
    const std::scoped_lock lock(mutex);
    return loss;
  }

  std::mutex mutex;
  std::vector<std::string> frames;
  std::string loss;
  ConnectionManager connections{kLoopback};
};

struct Connection : ::testing::TestWithParam<bool> {
  void set_workers(const std::string& senders_key, const std::string& receivers_key) {
    std::vector<WorkerAddress> addresses{sender.connections.address(),
                                         receiver.connections.address()};
    if (GetParam()) {
      addresses[1].host_identity = "another host";
    }
    sender.connections.set_workers(0, addresses, senders_key);
    receiver.connections.set_workers(1, addresses, receivers_key);
  }

  /// A raw socket to the receiver, on which no handshake has been made.
  Descriptor connect_raw() {
    const WorkerAddress& address = receiver.connections.address();
    Descriptor socket(::socket(GetParam() ? AF_INET : AF_UNIX, SOCK_STREAM, 0));
    const sockaddr_in tcp{AF_INET, htons(address.port), {htonl(INADDR_LOOPBACK)}};
    sockaddr_un local{AF_UNIX};
    const auto length = offsetof(sockaddr_un, sun_path) + 1 +
                        address.socket_name.copy(&local.sun_path[1], sizeof local.sun_path - 1);
    EXPECT_EQ(GetParam()
                  ? ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&tcp), sizeof tcp)
                  : ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&local), length),
              0);
    return socket;
  }

  /// Sends a hello that was made with `key` for `challenge`, or for the real one, and then `bytes`.
  /// Returns the real challenge, and how much came before the connection ended.
  std::pair<Nonce, std::size_t> shake_hands(const std::string& key, const std::string& bytes,
                                            std::optional<Nonce> challenge = {}) {
    const Descriptor socket = connect_raw();
    Nonce real{};
    EXPECT_EQ(::recv(socket.get(), real.data(), real.size(), MSG_WAITALL), std::ssize(real));
    Hello hello{0, make_nonce()};
    hello.hmac = handshake_hmac(key, HandshakeRole::Client, 1, challenge.value_or(real), hello);
    std::string stream;
    put(stream, hello);
    // On a Unix socket, the byte that would carry the ring's descriptor.
    stream += std::string(GetParam() ? 0 : 1, '\0') + bytes;
    ::send(socket.get(), stream.data(), stream.size(), MSG_NOSIGNAL);
    std::array<char, 100> answer{};
    return {real, std::max<ssize_t>(::recv(socket.get(), answer.data(), 100, MSG_WAITALL), 0)};
  }

  FakeWorker sender;
  FakeWorker receiver;
};

std::string prefix(std::uint64_t head) {
  std::string bytes;
  put(bytes, head);
  put<std::uint64_t>(bytes, 0);
  return bytes;
}

TEST_P(Connection, KeepsFramesWholeAndInOrderEvenIfTheReceiverIsLate) {
  set_workers("key", "key");
  sender.serve();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::string> expected;
  const std::vector<std::size_t> sizes{0,
                                       1,
                                       kSharedBlobBytes - 1,
                                       kSharedBlobBytes,
                                       kSlotBytes,
                                       kSlotBytes + 1,
                                       (3 * kSlots * kSlotBytes) + 5};
  for (int index = 0; index < 24; ++index) {
    if (index == 8) {
      EXPECT_GT(sender.connections.backlog_bytes(1), 0U);
      receiver.serve();
    } else if (index == 12) {
      ASSERT_TRUE(eventually([&] { return sender.connections.backlog_bytes(1) == 0; }));
    }
    const std::size_t first = sizes[index % sizes.size()];
    std::string bytes(first + sizes[random() % sizes.size()], '\0');
    std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
    const Bytes all = std::as_bytes(std::span(bytes));
    sender.connections.send(1, {std::to_string(index), {all.first(first), all.subspan(first)}});
    expected.push_back(std::to_string(index) + bytes);
    std::ranges::fill(bytes, 'x');
  }
  ASSERT_TRUE(eventually([&] { return receiver.received().size() == expected.size(); }));
  EXPECT_TRUE(receiver.received() == expected);
}

TEST_P(Connection, OfAnotherJobIsRefused) {
  set_workers("one key", "another");
  sender.serve();
  receiver.serve();
  sender.connections.send(1, {"payload"});
  EXPECT_TRUE(eventually([&] { return !sender.lost().empty(); }));
  EXPECT_TRUE(receiver.received().empty());
  EXPECT_EQ(receiver.lost(), "");
}

TEST_P(Connection, WithoutTheKeyGetsNothingAndHoldsNobodyUp) {
  set_workers("key", "key");
  sender.serve();
  receiver.serve();
  std::vector<Descriptor> silent(100);
  std::ranges::generate(silent, [&] { return connect_raw(); });
  const auto [challenge, answered] = shake_hands("guess", prefix(2) + "hi");
  EXPECT_EQ(answered, 0U);
  // A hello that was right for an earlier connection.
  EXPECT_EQ(shake_hands("key", prefix(2) + "hi", challenge).second, 0U);

  sender.connections.send(1, {"payload"});
  ASSERT_TRUE(eventually([&] { return !receiver.received().empty(); }));
  EXPECT_EQ(receiver.received(), std::vector<std::string>{"payload"});
  EXPECT_EQ(receiver.lost(), "");
}

TEST_P(Connection, EndsAtAFrameBeyondTheLimit) {
  set_workers("key", "key");
  receiver.serve();
  EXPECT_EQ(shake_hands("key", prefix(2) + "hi" + prefix(kHeadLimit + 1)).second, sizeof(Hmac));
  EXPECT_TRUE(eventually([&] { return !receiver.lost().empty(); }));
  EXPECT_THAT(receiver.lost(), HasSubstr("the limit is 1073741824"));
  EXPECT_EQ(receiver.received(), std::vector<std::string>{"hi"});
}

INSTANTIATE_TEST_SUITE_P(Rpc, Connection, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "Tcp" : "Unix"; });

TEST(HandshakeClient, SendsNothingToAListenerThatLacksTheKey) {
  const Listener listener = listen_on(kLoopback, 0);
  FakeWorker sender;
  sender.connections.set_workers(
      0, {sender.connections.address(), {"another host", "", kLoopback, listener.port}},
      "the secret itself");
  sender.serve();
  sender.connections.send(1, {"payload"});
  const Descriptor socket(::accept(listener.socket.get(), nullptr, nullptr));
  const std::string challenge_and_answer(sizeof(Nonce) + sizeof(Hmac), 'x');
  ::send(socket.get(), challenge_and_answer.data(), challenge_and_answer.size(), MSG_NOSIGNAL);
  std::string heard(1000, '\0');
  heard.resize(::recv(socket.get(), heard.data(), heard.size(), MSG_WAITALL));
  EXPECT_EQ(heard.size(), sizeof(Hello));
  EXPECT_THAT(heard, ::testing::Not(HasSubstr("secret")));
  EXPECT_TRUE(eventually([&] { return !sender.lost().empty(); }));
  EXPECT_THAT(sender.lost(), HasSubstr("could not prove"));
}

TEST(Hmac, IsHmacSha256) {
  // The second case of RFC 4231.
  const Hmac hmac = hmac_sha256("Jefe", "what do ya want for nothing?");
  EXPECT_THAT(std::span(hmac).first(4), ::testing::ElementsAre(0x5b, 0xdc, 0xc1, 0x46));
}

}  // namespace
}  // namespace isograd::rpc
