#pragma once

// The lists and dicts inside an `IValue`, whose element types are known only at run time.

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <ATen/core/ivalue.h>

namespace isograd {

/// Its constructor takes the type that the elements are declared to have.
using GenericList = c10::impl::GenericList;
/// Its constructor takes the declared types of the keys and the values. It keeps insertion order.
using GenericDict = c10::impl::GenericDict;

}  // namespace isograd
