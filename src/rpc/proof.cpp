#include "rpc/proof.h"

#include <isograd/error.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "base/text.h"

namespace isograd::rpc {

Nonce make_nonce() {
  Nonce nonce{};
  if (RAND_bytes(nonce.data(), nonce.size()) != 1) {
    throw Error("OpenSSL has no source of random numbers.");
  }
  return nonce;
}

Proof prove(std::string_view key, std::string_view statement) {
  Proof proof{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(statement.data()), statement.size(), proof.data(),
           nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA-256.");
  }
  return proof;
}

bool are_equal(const Proof& first, const Proof& second) {
  return CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

Proof connection_proof(std::string_view key, Side side, int acceptor, const Nonce& challenge,
                       const Hello& hello) {
  std::string statement =
      text(side == Side::Dialler ? "dialler " : "acceptor ", hello.worker, " ", acceptor, " ");
  statement.append(challenge.begin(), challenge.end());
  statement.append(hello.nonce.begin(), hello.nonce.end());
  return prove(key, statement);
}

}  // namespace isograd::rpc
