# Fits a build folder to this machine: `cmake -C cmake/host.cmake ...`

# A file that includes LibTorch's JIT headers takes about 2 GiB to compile.
include(ProcessorCount)
ProcessorCount(jobs)
cmake_host_system_information(RESULT memory_mib QUERY TOTAL_PHYSICAL_MEMORY)
math(EXPR jobs_that_fit "(${memory_mib} + 2047) / 2048")
if(jobs EQUAL 0 OR jobs GREATER jobs_that_fit)
  set(jobs ${jobs_that_fit})
endif()
set(CMAKE_JOB_POOLS compile=${jobs} CACHE STRING "How many compilers run at once")
set(CMAKE_JOB_POOL_COMPILE compile CACHE STRING "The pool that compilers run in")

# With relative paths and no regard for file times, a clone in another folder hits the same cache entries.
# ccache stores nothing that involves a precompiled header without pch_defines and time_macros.
find_program(CCACHE ccache)
if(CCACHE)
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_BASEDIR=${root} CCACHE_NOHASHDIR=1
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE}
    CACHE STRING "What wraps the compiler")
endif()
