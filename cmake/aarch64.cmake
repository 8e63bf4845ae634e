# Cross-compiles with Debian's toolchain, and runs the tests under QEMU: `cmake --toolchain cmake/aarch64.cmake ...`

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)

# QEMU looks for each file under this root first. LibTorch crashes on the host's /proc/cpuinfo, so it gets one of Arm.
# That names a core with no extensions: the flags that count are those of QEMU_CPU.
set(root ${CMAKE_BINARY_DIR}/root)
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
file(WRITE ${root}/proc/cpuinfo "")
foreach(count RANGE 1 ${cores})
  math(EXPR core "${count} - 1")
  file(APPEND ${root}/proc/cpuinfo "processor : ${core}\nFeatures : fp asimd\nCPU implementer : 0x41\n"
    "CPU architecture: 8\nCPU variant : 0x0\nCPU part : 0xd08\nCPU revision : 0\n\n")
endforeach()
file(CREATE_LINK /usr/aarch64-linux-gnu/lib ${root}/lib SYMBOLIC)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${root})

# The system's GoogleTest is built for the host, but Debian has its source too.
set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest CACHE PATH "")

# The host's Python runs the build, but the extension is for that of this prefix.
if(DEFINED ENV{STILLRUN_ARM_PYTHON})
  file(GLOB Python_INCLUDE_DIR $ENV{STILLRUN_ARM_PYTHON}/include/python3.*)
endif()
