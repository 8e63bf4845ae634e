"""Small tools that every other part uses: calls, copies of modules, and errors."""
