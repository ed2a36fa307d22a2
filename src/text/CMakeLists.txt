tessera_library(text
  SOURCES detokenizer.cpp reply_parser.cpp reply_syntax.cpp stop_strings.cpp tokenizer.cpp
    tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/decoder.cpp tokenizer/normalizer.cpp tokenizer/pattern.cpp
    tokenizer/pipeline.cpp tokenizer/pre_tokenizer.cpp tokenizer/reader.cpp tokenizer/tokenizer_file.cpp
    tokenizer/utf8.cpp tokenizer/vocabulary.cpp
  USES tessera_base static::pcre2-8 static::utf8proc)

add_subdirectory(jinja)
target_link_libraries(tessera_text PUBLIC tessera_jinja)
