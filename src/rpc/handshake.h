#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace isograd::rpc {

using Nonce = std::array<unsigned char, 32>;
/// Shows that its maker knows a key, and gives the key away to nobody.
using Hmac = std::array<unsigned char, 32>;

Nonce make_nonce();
/// HMAC-SHA-256.
Hmac hmac_sha256(std::string_view key, std::string_view statement);
/// In constant time.
bool are_equal(const Hmac& first, const Hmac& second);

/// Opens a connection. The acceptor sends a nonce, the dialler answers with a `Hello`, and if its
/// proof holds the acceptor sends one of its own.
struct Hello {
  std::int32_t worker = 0;
  Nonce nonce{};
  Hmac hmac{};
};

enum class HandshakeRole : std::uint8_t { Client, Server };
/// Covers both nonces and both workers, so that it serves for no other connection.
Hmac handshake_hmac(std::string_view key, HandshakeRole role, int server, const Nonce& challenge,
                    const Hello& hello);

}  // namespace isograd::rpc
