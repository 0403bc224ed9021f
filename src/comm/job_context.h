#pragma once

#include <memory>

#include "base/settings.h"

namespace isograd {

class DeviceGroups;
class Job;
class ShmHost;

/// What all communicators of a job share. The job ends when the last copy is destroyed.
struct JobContext {
  Settings settings;
  std::shared_ptr<Job> job;
  std::shared_ptr<ShmHost> host;
  std::shared_ptr<DeviceGroups> device_groups;
};

}  // namespace isograd
