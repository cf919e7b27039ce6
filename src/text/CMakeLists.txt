qvl_layer(text
  SOURCES added_tokens.c bpe.c bpe_files.c detokenizer.c pipeline.c template.c tokenizer.c
          tokenizer_config.c tokenizer_load.c unicode.c
          grammar/automaton.c grammar/charset.c grammar/derive.c grammar/grammar.c grammar/masks.c
          grammar/regex.c grammar/regex_class.c grammar/schema.c grammar/schema_containers.c
          grammar/schema_demand.c grammar/schema_formats.c grammar/schema_scalars.c grammar/spelling.c
          grammar/terms.c grammar/terms_either.c grammar/vocabulary.c
          jinja/builtins.c jinja/evaluate.c jinja/filters.c jinja/lexer.c jinja/number.c jinja/operators.c
          jinja/parse_expression.c jinja/parser.c jinja/predicates.c jinja/print.c jinja/run.c
          jinja/sequences.c jinja/strings.c jinja/subscripts.c jinja/text.c jinja/value.c
  USES base
  PACKAGES libpcre2-8 libutf8proc)
