#pragma once

// The ranks *meet* whenever one needs the others: to begin a call of the trainer, to gather a unit,
// or to get rid of gradients. Each says what it has come for, and which gradients it has. A rank
// that is waiting for something else comes to every meeting meanwhile. So the ranks' graphs may
// differ in any way, and a rank with no micro-batch only serves.
//
// Gradients are summed in *rounds*, with one term from each rank. A parameter's terms are added as
// soon as every rank has one or has ended its round.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "compat/gradient_hooks.h"
#include "elastic/shard_store.h"
#include "elastic/units.h"
#include "gradients/gradient_pool.h"

namespace isograd::elastic {

/// It is sent as bytes.
struct Request {
  enum class Reason : std::int64_t { Call, Gather, FullBucket, EndOfRound };

  Reason reason = Reason::Call;
  /// The unit or the kind of call.
  std::int64_t subject = 0;
  /// For a call: a hash of what must be equal on all ranks.
  std::uint64_t fingerprint = 0;
  /// For a call, whether a joiner is waiting. At the end of a round, whether `loss_of` has thrown.
  std::int64_t flag = 0;
};

/// Thread-safe during a backward pass.
class Meetings final : private GradientListener {
 public:
  /// How a step's gradients are summed.
  enum class Order : std::uint8_t {
    /// In a round for each micro-batch of a rank, onto the running sums, in rank order.
    OfMicroBatches,
    /// In one round, after each rank has added up its own.
    Any,
  };

  /// `units` is null below level 3. A gather outside a step ends with a barrier, and then adds one
  /// to `calls` on all ranks. All three must outlive this.
  Meetings(ShardStore& store, Units* units, std::int64_t& calls, Rethrow rethrow);

  /// Null between two generations.
  void set_comm(std::shared_ptr<Communicator> comm);
  [[nodiscard]] Order order() const { return order_; }

  /// Collective. Meets until all ranks have come for the same reason, and returns their requests.
  std::vector<Request> await_all(const Request& own);
  /// The others must be in `await_all` or in a backward pass, now or later.
  void gather(std::size_t unit, const std::vector<at::Tensor>& outputs);

  /// Forgets all gradients.
  void begin_step();
  /// Local. Runs the last backward pass of this rank's round, during which gradients may be sent.
  void run_last_pass(c10::function_ref<void()> backward);
  /// Collective. Sends what is left. Returns whether any rank `has_failed`.
  bool end_round(bool has_failed);
  /// Whether a gradient has grown after it was sent. The step must then begin again, and that
  /// gradient will wait for the end of the round.
  [[nodiscard]] bool must_repeat() const { return must_repeat_; }
  /// By parameter: whether any rank has had a gradient in this step. Its owners have the sum.
  [[nodiscard]] const std::vector<bool>& used() const { return used_; }
  /// Local, also after a failure. The current stream then follows all work of the step.
  void end_step();

 private:
  /// What a rank has for one parameter in this round. It is sent as a byte.
  enum class Term : std::uint8_t { None, Waiting, Sent, Repeated };
  struct Attendee {
    Request request;
    std::vector<Term> terms;
  };

  void before_gradient(std::size_t /*parameter*/, const at::Tensor& /*gradient*/) override {}
  void after_gradient(std::size_t parameter) override;

  std::vector<Attendee> meet(const Request& own, const std::vector<at::Tensor>& outputs);
  [[nodiscard]] std::vector<Attendee> exchange(const CallScope& scope, const Request& own) const;
  void sum_gradients(const CallScope& scope, const std::vector<Attendee>& all);
  /// This rank's range of the parameter's running sum.
  at::Tensor sum_for(std::size_t parameter);

  ShardStore& store_;
  Units* const units_;
  std::int64_t& calls_;
  const Rethrow rethrow_;
  std::size_t bucket_bytes_ = 0;
  std::shared_ptr<Communicator> comm_;
  Order order_ = Order::OfMicroBatches;
  std::optional<GradientPool> pool_;

  std::recursive_mutex mutex_;
  std::vector<Term> terms_;
  /// The parameters that may get several gradients in one pass.
  std::vector<bool> is_late_;
  std::vector<bool> used_;
  bool is_in_step_ = false;
  bool is_listening_ = false;
  bool must_repeat_ = false;
  bool has_warned_ = false;
  /// Of the gradients that have come since the last meeting.
  std::size_t new_bytes_ = 0;
  std::optional<StreamSet> streams_;
  GradientHooks hooks_;
};

}  // namespace isograd::elastic
