tessera_library(ranks
  SOURCES host_collectives.cpp job.cpp launcher.cpp mpi.cpp steps.cpp
  USES tessera_runner Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(launcher.cpp PROPERTIES COMPILE_DEFINITIONS TESSERA_VERSION="${PROJECT_VERSION}")
