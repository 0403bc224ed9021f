#pragma once

// Values as JSON, with their tensors set aside under keys.

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <string>

#include "checkpoint/catalog.h"
#include "checkpoint/json.h"

namespace isograd::checkpoint {

/// A place is the path to a value, written as in Python: "extra['step']" for "extra" and "step".
std::string place_in(const std::string& place, const std::string& name);

/// Passes each tensor to `store` with its place, which is its key. Throws a `UsageError` that gives
/// the place of anything that a checkpoint cannot hold.
Json encode(const c10::IValue& value, const std::string& place,
            c10::function_ref<void(const std::string& key, const at::Tensor&)> store);

/// Throws `Malformed`, or an exception of the JSON library, for what `encode` would not return.
c10::IValue decode(const Json& json, c10::function_ref<at::Tensor(const std::string& key)> fetch);

/// Throws as `decode` would, and for a key that `catalog` lacks.
void check_encoded(const Json& json, const Catalog& catalog);

/// Null unless the encoded value is a tensor.
const std::string* key_in(const Json& json);

}  // namespace isograd::checkpoint
