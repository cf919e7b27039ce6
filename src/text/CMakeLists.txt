qvl_layer(text
  SOURCES added_tokens.c bpe.c bpe_files.c detokenizer.c pipeline.c template.c tokenizer.c
          tokenizer_config.c tokenizer_load.c unicode.c
          jinja/builtins.c jinja/evaluate.c jinja/filters.c jinja/lexer.c jinja/number.c jinja/operators.c
          jinja/parse_expression.c jinja/parser.c jinja/predicates.c jinja/print.c jinja/run.c
          jinja/sequences.c jinja/strings.c jinja/subscripts.c jinja/text.c jinja/value.c
  USES base
  PACKAGES libpcre2-8 libutf8proc)
