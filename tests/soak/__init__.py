"""Long runs that watch resident memory. STILLRUN_SOAK=full runs them at full length."""
