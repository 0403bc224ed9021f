#include <isograd/rpc.h>

#include <algorithm>

#include "base/text.h"
#include "rpc/start.h"
#include "rpc/waits.h"

namespace isograd::rpc {

RemoteError::RemoteError(std::string worker, std::string type, std::string text)
    : Error(isograd::text("On worker \"", worker, "\", ", type, ": ", text)),
      worker_(std::move(worker)),
      type_(std::move(type)),
      text_(std::move(text)) {}

To::To(const std::string& name, std::optional<Timeout> timeout) : id(0), timeout(timeout) {
  const auto agent = current_agent();
  id = static_cast<int>(std::ranges::find(agent->names(), name) - agent->names().begin());
  if (id == agent->size()) {
    throw UsageError(text("There is no worker named \"", name, "\". Rank 0, for example, is \"",
                          agent->names().front(), "\"."));
  }
}

WorkerInfo get_worker_info(const std::string& name) {
  const auto agent = current_agent();
  const int id = name.empty() ? agent->self() : To(name).id;
  return {agent->names()[id], id};
}

namespace detail {

c10::IValue call(const To& to, const std::string& function, const Values& arguments) {
  return current_agent()->call({to.id, function, to.timeout}, arguments);
}

FuturePtr start(const To& to, const std::string& function, const Values& arguments) {
  return current_agent()->start({to.id, function, to.timeout}, arguments);
}

ReferencePtr create(const To& to, const std::string& function, const Values& arguments) {
  return current_agent()->create({to.id, function, to.timeout}, arguments);
}

ReferencePtr own(c10::IValue value) {
  return current_agent()->references().own(std::move(value));
}

WorkerInfo owner_of(const Reference& reference) {
  return {reference.agent()->names()[reference.owner()], reference.owner()};
}

c10::IValue fetch(const ReferencePtr& reference, std::optional<Timeout> timeout) {
  return reference->agent()->references().fetch(reference, timeout);
}

c10::IValue local_value(const Reference& reference) {
  if (!reference.value()) {
    throw UsageError(text("local_value is for the RRef's owner, which is ",
                          reference.agent()->label(reference.owner()), ". Use to_here."));
  }
  return await(*reference.value());
}

FuturePtr make_future() {
  return c10::make_intrusive<c10::ivalue::Future>(c10::AnyType::get());
}

c10::IValue await(c10::ivalue::Future& future) {
  await_until(future, Deadline(kNoTimeout));
  future.waitAndThrow();
  return future.value();
}

}  // namespace detail
}  // namespace isograd::rpc
