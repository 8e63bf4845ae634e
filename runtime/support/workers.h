#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

namespace stillrun {

/// Ends the workers that OpenMP keeps for this thread. Its next parallel region starts new ones.
///
/// Call it before another thread takes over the work. GNU's OpenMP counts idle workers too, and with more than there
/// are cores, all sleep between regions. That makes a step of decoding several times slower.
inline void end_workers() {
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
}

}  // namespace stillrun
