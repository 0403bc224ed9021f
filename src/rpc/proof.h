#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace isograd::rpc {

using Nonce = std::array<unsigned char, 32>;
/// Shows that its maker knows a key, and gives the key away to nobody.
using Proof = std::array<unsigned char, 32>;

Nonce make_nonce();
/// HMAC-SHA-256.
Proof prove(std::string_view key, std::string_view statement);
/// In constant time.
bool are_equal(const Proof& first, const Proof& second);

/// Opens a connection. The acceptor sends a nonce, the dialler answers with a `Hello`, and if its
/// proof holds the acceptor sends one of its own.
struct Hello {
  std::int32_t worker = 0;
  Nonce nonce{};
  Proof proof{};
};

enum class Side : std::uint8_t { Dialler, Acceptor };
/// Covers both nonces and both workers, so that it serves for no other connection.
Proof connection_proof(std::string_view key, Side side, int acceptor, const Nonce& challenge,
                       const Hello& hello);

}  // namespace isograd::rpc
