#pragma once

// Presents safetensors files to `load` as a checkpoint that has only a model.

#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors_reader.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

/// Local. A manifest with no parts, whose keys are the names in `files`. safetensors has no ties,
/// so they are taken from `entries`: the names of a tied tensor refer to one key if the files have
/// just one of them, or copies that are equal in this rank's range.
Manifest manifest_for(const SafetensorsReader& files, const std::vector<ModelEntry>& entries);

/// A checksum of the tensors' names, shapes and first few elements. It tells two versions of a
/// model apart without reading them.
std::string fingerprint_of(const SafetensorsReader& files);

}  // namespace isograd::checkpoint
