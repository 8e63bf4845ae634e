# Fails if an object compiled for one instruction set defines a weak symbol outside that set's namespace, or has a
# static initialiser. Either could run on a processor that lacks the instructions.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]* (W |t _GLOBAL__sub_I)[^\n]*" shared "${symbols}")
list(FILTER shared EXCLUDE REGEX "stillrun::kernels::${ISA}::")
if(shared)
  list(JOIN shared "\n" shared)
  message(FATAL_ERROR "Code compiled for ${ISA} may be linked into other code:\n${shared}")
endif()
