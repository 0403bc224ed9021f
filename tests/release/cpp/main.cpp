// Uses the whole C++ interface of release 0.1. FOLDER must be empty, and an absolute path.
//
//     isograd run -n 3 release_program FOLDER

#include <exception>
#include <iostream>

#include "checks.h"

int main(int argc, char** argv) {
  try {
    release::expect(argc == 2);
    const std::filesystem::path folder = argv[1];
    const isograd::Group world = isograd::init();
    release::expect(world.size() == release::kRanks);
    release::check_collectives(world);
    release::check_data_parallel(world);
    release::check_sharding(world);
    release::check_checkpoints(world, folder);
    release::check_pipelines(world, folder);
    release::check_verify(world);
    release::check_rpc(world);
    release::check_jobs(world, folder);
    std::cout << "rank " << world.rank() << " passed over " << world.transport() << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
