# Defines GTest::gtest and GTest::gtest_main: the system's, or else built from Google's release.

include(FetchContent)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/releases/download/v1.15.2/googletest-1.15.2.tar.gz
  URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
  SYSTEM FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)
