#pragma once

#include <stdexcept>

namespace isograd {

/// The base of every error that isograd raises.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument, setting or address. Nothing was sent, and the job can go on.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Ranks disagree about a call or about the model. Fatal: every later call of the job raises it.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank that was needed has died or left. Fatal, unless it ended a remote call.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// A wait reached its deadline. Fatal, unless it was for a remote call or in `init`.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// The backward pass threw on another rank, or a stage of a pipeline did. No rank keeps a gradient
/// of that step, and it can be tried again.
class StepAbortedError : public Error {
 public:
  using Error::Error;
};

}  // namespace isograd
