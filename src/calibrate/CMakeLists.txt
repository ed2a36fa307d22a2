tessera_library(calibrate
  SOURCES algebra.cpp checkpoint_writer.cpp observer.cpp quantize.cpp rounding.cpp smoothing.cpp text_windows.cpp
  USES tessera_model tessera_cpu tessera_text)

# The loops between the back end's products are left to the compiler to vectorise.
set_source_files_properties(algebra.cpp observer.cpp rounding.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)
