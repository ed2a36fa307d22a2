tessera_library(jinja
  SOURCES ../chat_template.cpp expression_parser.cpp filters.cpp functions.cpp interpreter.cpp lexer.cpp methods.cpp
          operators.cpp printing.cpp statement_parser.cpp strings.cpp template.cpp value.cpp
  USES tessera_base static::utf8proc)
