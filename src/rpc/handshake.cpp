#include "rpc/handshake.h"

#include <isograd/error.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "base/text.h"

namespace isograd::rpc {

void check_secret_length(std::string_view secret) {
  constexpr std::size_t kShortestSecret = 16;
  if (secret.size() < kShortestSecret) {
    throw UsageError(text(secret.empty()
                              ? "The workers are on several hosts, but ISOGRAD_SECRET is not set."
                              : "ISOGRAD_SECRET is too short.",
                          " Give all processes the same random text of at least ", kShortestSecret,
                          " characters, such as that of `openssl rand -hex 32`."));
  }
}

Nonce make_nonce() {
  Nonce nonce{};
  if (RAND_bytes(nonce.data(), nonce.size()) != 1) {
    throw Error("OpenSSL has no source of random numbers.");
  }
  return nonce;
}

Hmac hmac_sha256(std::string_view key, std::string_view statement) {
  Hmac hmac{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(statement.data()), statement.size(), hmac.data(),
           nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA-256.");
  }
  return hmac;
}

bool are_equal(const Hmac& first, const Hmac& second) {
  return CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

Hmac handshake_hmac(std::string_view key, HandshakeRole role, int server, const Nonce& challenge,
                    const Hello& hello) {
  std::string statement = text(role == HandshakeRole::Client ? "dialler " : "acceptor ",
                               hello.worker, " ", server, " ");
  statement.append(challenge.begin(), challenge.end());
  statement.append(hello.nonce.begin(), hello.nonce.end());
  return hmac_sha256(key, statement);
}

}  // namespace isograd::rpc
