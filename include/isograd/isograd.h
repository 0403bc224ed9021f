#pragma once

#include <isograd/checkpoint.h>
#include <isograd/clipping.h>
#include <isograd/data_parallel.h>
#include <isograd/dist_autograd.h>
#include <isograd/error.h>
#include <isograd/group.h>
#include <isograd/init.h>
#include <isograd/long_runs.h>
#include <isograd/loss.h>
#include <isograd/pipeline.h>
#include <isograd/rpc.h>
#include <isograd/sampler.h>
#include <isograd/sharded_optimizer.h>
#include <isograd/sharded_parameters.h>
#include <isograd/sync_batch_norm.h>
#include <isograd/verify.h>
