#pragma once

#include <stdexcept>

namespace isograd {

/// The base of every error that isograd raises. An error that is "fatal" fails the whole job: every
/// pending and later call of the job raises it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument, setting or address. The job can go on.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Ranks disagree about a call or about the model. Fatal.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank that was needed has died or left. Fatal, except when an RPC call raises it.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// A wait reached its deadline. Fatal, except when an RPC call or `init` raises it.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// The forward or backward pass threw on another rank, or a stage of a pipeline did. No rank keeps
/// a gradient of that step, and it can be tried again.
class StepAbortedError : public Error {
 public:
  using Error::Error;
};

}  // namespace isograd
