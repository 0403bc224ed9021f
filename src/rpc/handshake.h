#pragma once

// The handshake that opens every connection. A call runs code, so each side proves that it knows
// the job's key, without sending the key:
// 1. The server, which accepted the connection, sends a random nonce as its challenge.
// 2. The client sends a `Hello`: its rank, a nonce of its own, and its `handshake_hmac`.
// 3. The server checks that HMAC, and closes the connection if it is wrong. Otherwise it answers
//    with its own `handshake_hmac`.
// 4. The client checks the answer, and only then sends frames.
//
// The frames themselves are neither encrypted nor authenticated.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace isograd::rpc {

using Nonce = std::array<unsigned char, 32>;
/// An HMAC-SHA-256 digest.
using Hmac = std::array<unsigned char, 32>;

/// Throws a `UsageError` if ISOGRAD_SECRET is so short that it could be guessed.
void check_secret_length(std::string_view secret);

Nonce make_nonce();
Hmac hmac_sha256(std::string_view key, std::string_view statement);
/// Compares in constant time, so that the timing reveals nothing about the expected digest.
bool are_equal(const Hmac& first, const Hmac& second);

/// The client's message in the handshake.
struct Hello {
  std::int32_t worker = 0;
  Nonce nonce{};
  Hmac hmac{};
};

enum class HandshakeRole : std::uint8_t { Client, Server };
/// The HMAC that `role` sends. It covers the role, both ranks and both nonces, so it cannot be
/// replayed on another connection or reflected to its sender.
Hmac handshake_hmac(std::string_view key, HandshakeRole role, int server, const Nonce& challenge,
                    const Hello& hello);

}  // namespace isograd::rpc
