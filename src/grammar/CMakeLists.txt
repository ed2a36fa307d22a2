include(${PROJECT_SOURCE_DIR}/cmake/Xgrammar.cmake)

tessera_library(grammar
  SOURCES closer.cpp compiler.cpp ebnf.cpp json_rules.cpp language.cpp pattern.cpp rules.cpp scalars.cpp schema.cpp
    shapes.cpp xgrammar_hooks.cpp
  USES tessera_text)
target_link_libraries(tessera_grammar PRIVATE xgrammar)
