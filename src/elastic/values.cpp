#include "elastic/values.h"

#include <ATen/ops/empty.h>

#include "checkpoint/values.h"
#include "comm/agreement.h"
#include "comm/broadcast.h"
#include "compat/generic_containers.h"
#include "device/tensors.h"

namespace isograd::elastic {

c10::IValue to_dict(const Fields& fields) {
  GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [name, value] : fields) {
    dict.insert(name, value);
  }
  return dict;
}

Fields to_fields(const c10::IValue& dict) {
  Fields fields;
  for (const auto& item : dict.toGenericDict()) {
    fields[item.key().toStringRef()] = item.value();
  }
  return fields;
}

Form Form::of(const c10::IValue& value, Tensors& tensors) {
  checkpoint::Json forms = checkpoint::Json::object();
  checkpoint::Json encoded =
      checkpoint::encode(value, "state", [&](const std::string& key, const at::Tensor& tensor) {
        tensors[key] = contiguous_as(tensor, tensor.scalar_type());
        forms[key] = {tensor.sizes().vec(), tensor.scalar_type(), tensor.is_cpu()};
      });
  return Form({{"value", std::move(encoded)}, {"tensors", std::move(forms)}});
}

std::map<std::string, Form::TensorForm> Form::tensors(c10::Device device) const {
  std::map<std::string, TensorForm> forms;
  for (const auto& [key, form] : json_.at("tensors").items()) {
    forms[key] = {form.at(0), at::device(form.at(2).get<bool>() ? c10::Device(c10::kCPU) : device)
                                  .dtype(form.at(1).get<at::ScalarType>())};
  }
  return forms;
}

c10::IValue Form::fill(const Tensors& tensors) const {
  return checkpoint::decode(json_.at("value"),
                            [&](const std::string& key) { return tensors.at(key); });
}

c10::IValue broadcast_value(const CallScope& scope, const c10::IValue& value, int root,
                            c10::Device device) {
  if (scope.info().size() == 1) {
    return value;
  }
  const bool is_root = scope.info().rank == root;
  Tensors tensors;
  const Form form(checkpoint::parse_json(
      broadcast_text(scope, is_root ? Form::of(value, tensors).json().dump() : "", root)));
  std::vector<at::Tensor> list;
  for (const auto& [key, each] : form.tensors(device)) {
    list.push_back(is_root ? tensors.at(key) : tensors[key] = at::empty(each.sizes, each.options));
  }
  broadcast_coalesced(scope, list, root, "The broadcast of the trainer's state");
  return is_root ? value : form.fill(tensors);
}

}  // namespace isograd::elastic
