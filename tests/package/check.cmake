# Builds and runs the project in consumer/ against the build tree BUILD. With INSTALL, against an
# installation of BUILD that has been moved.

function(run)
  execute_process(COMMAND ${ARGV} COMMAND_ECHO STDOUT COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
set(prefix ${BUILD})
if(INSTALL)
  set(prefix ${SCRATCH}/prefix)
  set(LAUNCHER ${prefix}/${BINDIR}/isograd)
  run(${CMAKE_COMMAND} --install ${BUILD} --config ${CONFIG} --prefix ${SCRATCH}/staged)
  file(RENAME ${SCRATCH}/staged ${prefix})
endif()

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${SCRATCH}/build -G ${GENERATOR}
  -C ${SETTINGS} -DCMAKE_PREFIX_PATH=${prefix})
run(${CMAKE_COMMAND} --build ${SCRATCH}/build)

file(GLOB_RECURSE consumer ${SCRATCH}/build/consumer)
run(${consumer} 1)
run(${LAUNCHER} run -n 2 ${consumer} 2)
file(REMOVE_RECURSE ${SCRATCH})
