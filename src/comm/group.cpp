#include <c10/util/accumulate.h>
#include <isograd/error.h>
#include <isograd/group.h>

#include "base/text.h"
#include "comm/communicator.h"
#include "device/tensors.h"

namespace isograd {

Work::Work(std::shared_ptr<Completion> completion) : completion_(std::move(completion)) {}

void Work::wait() const {
  completion_->wait();
}

bool Work::done() const {
  return completion_->done();
}

Group::Group(std::shared_ptr<Communicator> comm) : comm_(std::move(comm)) {}

int Group::rank() const {
  return comm_->info().rank;
}

int Group::size() const {
  return comm_->info().size();
}

std::string_view Group::transport() const {
  return comm_->transport_name();
}

Group Group::split(int color, int key) const {
  return Group(comm_->split(color, key));
}

at::Tensor Group::empty(at::IntArrayRef sizes, at::ScalarType dtype) const {
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; })) {
    throw UsageError(text("empty got the sizes ", sizes, ", of which one is negative."));
  }
  return alias_of(comm_->allocate(c10::multiply_integers(sizes), dtype).view(sizes));
}

void Group::all_reduce(const at::Tensor& tensor, ReduceOp op) const {
  comm_->run(Operation::all_reduce(tensor, op));
}

Work Group::all_reduce_async(const at::Tensor& tensor, ReduceOp op) const {
  return Internals::work(comm_->start(Operation::all_reduce(tensor, op)));
}

void Group::reduce(const at::Tensor& tensor, int root, ReduceOp op) const {
  comm_->run(Operation::reduce(comm_->info(), tensor, root, op));
}

Work Group::reduce_async(const at::Tensor& tensor, int root, ReduceOp op) const {
  return Internals::work(comm_->start(Operation::reduce(comm_->info(), tensor, root, op)));
}

void Group::broadcast(const at::Tensor& tensor, int root) const {
  comm_->run(Operation::broadcast(comm_->info(), tensor, root));
}

Work Group::broadcast_async(const at::Tensor& tensor, int root) const {
  return Internals::work(comm_->start(Operation::broadcast(comm_->info(), tensor, root)));
}

void Group::all_gather(const at::Tensor& output, const at::Tensor& input) const {
  comm_->run(Operation::all_gather(comm_->info(), output, input));
}

Work Group::all_gather_async(const at::Tensor& output, const at::Tensor& input) const {
  return Internals::work(comm_->start(Operation::all_gather(comm_->info(), output, input)));
}

void Group::gather(const at::Tensor& output, const at::Tensor& input, int root) const {
  comm_->run(Operation::gather(comm_->info(), output, input, root));
}

Work Group::gather_async(const at::Tensor& output, const at::Tensor& input, int root) const {
  return Internals::work(comm_->start(Operation::gather(comm_->info(), output, input, root)));
}

void Group::scatter(const at::Tensor& output, const at::Tensor& input, int root) const {
  comm_->run(Operation::scatter(comm_->info(), output, input, root));
}

Work Group::scatter_async(const at::Tensor& output, const at::Tensor& input, int root) const {
  return Internals::work(comm_->start(Operation::scatter(comm_->info(), output, input, root)));
}

void Group::reduce_scatter(const at::Tensor& output, const at::Tensor& input, ReduceOp op) const {
  comm_->run(Operation::reduce_scatter(comm_->info(), output, input, op));
}

Work Group::reduce_scatter_async(const at::Tensor& output, const at::Tensor& input,
                                 ReduceOp op) const {
  return Internals::work(comm_->start(Operation::reduce_scatter(comm_->info(), output, input, op)));
}

void Group::all_to_all(const at::Tensor& output, const at::Tensor& input,
                       at::IntArrayRef output_splits, at::IntArrayRef input_splits) const {
  comm_->run(Operation::all_to_all(comm_->info(), output, input, output_splits, input_splits));
}

Work Group::all_to_all_async(const at::Tensor& output, const at::Tensor& input,
                             at::IntArrayRef output_splits, at::IntArrayRef input_splits) const {
  return Internals::work(comm_->start(
      Operation::all_to_all(comm_->info(), output, input, output_splits, input_splits)));
}

void Group::barrier() const {
  comm_->run(Operation::barrier());
}

Work Group::barrier_async() const {
  return Internals::work(comm_->start(Operation::barrier()));
}

void Group::send(const at::Tensor& tensor, int to, int tag) const {
  comm_->run_transfer(Transfer::Direction::Send, tensor, to, tag);
}

Work Group::send_async(const at::Tensor& tensor, int to, int tag) const {
  return Internals::work(comm_->start_transfer(Transfer::Direction::Send, tensor, to, tag));
}

void Group::recv(const at::Tensor& tensor, int from, int tag) const {
  check_rank("recv", comm_->info(), from);
  comm_->run_transfer(Transfer::Direction::Receive, tensor, from, tag);
}

Work Group::recv_async(const at::Tensor& tensor, int from, int tag) const {
  check_rank("recv", comm_->info(), from);
  return Internals::work(comm_->start_transfer(Transfer::Direction::Receive, tensor, from, tag));
}

}  // namespace isograd
