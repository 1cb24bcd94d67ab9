// Splits preprocessed text into tokens and directives, and pairs its brackets.
#pragma once
#include "words.h"

struct Token {
  Index start;
  Word word;
  Index mate;  // The closing bracket of an opening one; else the token itself.
  Index length : 30, is_own : 1, is_suffix : 1;
};

struct Directive {
  enum Kind {
    MARKER,
    MACRO,
    STATE,     // A pragma that holds until another ends it.
    ATTACHED,  // One about the declaration or statement that follows.
    UNKNOWN,
  } kind;
  Index start, end;
  Index next_token;
};

class Text {
 public:
  const char* data;
  Vector<Token> tokens;
  Vector<Directive> directives;
  Vector<Word> in_pragmas;
  Index count;  // Of tokens. A few of END follow them, and one is the first.

  // A file is a library's if its path starts with one of `libraries`. All others are the user's own.
  Text(const char* text, Index size, const Vector<const char*>& libraries) : data(text), libraries_(libraries) {
    if (!starts_with(text, "# ")) refuse("it has no line markers");
    tokens.reserve(size / 4);
    tokens.add({});
    for (const char* at = text; at < text + size;) {
      if (*at == ' ' || *at == '\n' || *at == '\t' || *at == '\r' || *at == '\f') ++at;
      else if (*at == '#' && starts_line(at)) at = directive(at);
      else at = token(at);
    }
    count = tokens.size;
    for (Index open : open_) tokens[open].mate = count;
    for (int padding = 0; padding < 4; ++padding) tokens.add({size, END, tokens.size, 0, true});
  }

  __attribute__((always_inline)) Word operator[](Index at) const { return tokens[at].word; }

  // Returns the token after this one, or after the bracket that closes it.
  Index after(Index at) const { return tokens[at].mate + 1; }

  // Returns the token after the template arguments that open at `at`, or 0 if they do not close.
  Index after_angles(Index at) const {
    for (int depth = 0; at < count; at = after(at)) {
      Word word = tokens[at].word;
      if (word == '<' && (!depth || opens_angles(at))) ++depth;
      else if (word == '>' && !--depth) return at + 1;
      else if (word == ';' || word == ')' || word == '}') break;
    }
    return 0;
  }

  bool opens_angles(Index at) const {
    Word before = tokens[at - 1].word;
    if (!is_name(before)) return before == TEMPLATE || before == CAST;
    return words[before].is_template || tokens[at - 2].word == TEMPLATE;
  }

  // Returns the comma that ends the item of a list which starts at `at`, or else `end`.
  Index item_end(Index at, Index end) const {
    end = end < count ? end : count;
    while (at < end && tokens[at].word != ',') {
      Index next = tokens[at].word == '<' && opens_angles(at) ? after_angles(at) : 0;
      at = next ? next : after(at);
    }
    return at < end ? at : end;
  }

  // Returns the parenthesis with which this name is called, or 0.
  Index call_of(Index name) const {
    Index at = tokens[name + 1].word == '<' ? after_angles(name + 1) : name + 1;
    if (tokens[at].word == ')' && tokens[at + 1].word == '(') ++at;
    return tokens[at].word == '(' ? at : 0;
  }

  bool has(Word word, Index from, Index to) const {
    while (from < to && tokens[from].word != word) ++from;
    return from < to;
  }

 private:
  static bool in_name(unsigned char c) {
    return unsigned((c | 32) - 'a') < 26 || c == '_' || is_digit(c) || c == '$' || c == '\\' || c > 127;
  }
  static bool is_digit(char c) { return unsigned(c - '0') < 10; }

  bool starts_line(const char* at) const {
    while (at > data && (at[-1] == ' ' || at[-1] == '\t')) --at;
    return at == data || at[-1] == '\n';
  }

  const char* add(const char* start, const char* end, Word word, bool is_suffix = false) {
    tokens.add({Index(start - data), word, tokens.size, Index(end - start), is_own_, is_suffix});
    return end;
  }

  // The suffix `if` is no keyword, and counts as `i`.
  const char* add_suffix(const char* start, const char* end) {
    Word word = start == end ? END : words.of(start, end - start);
    return word ? add(start, end, is_name(word) ? word : words.of(start, 1), true) : end;
  }

  const char* token(const char* start) {
    const char* at = start;
    if (is_digit(*at) || (*at == '.' && is_digit(at[1]))) return number(start);
    while (in_name(*at)) ++at;
    bool is_prefix = (*at == '"' || *at == '\'') && at - start <= 3 && strspn(start, "uUL8R") == size_t(at - start);
    if (is_prefix) return quoted(start, at);
    if (at > start) return add(start, at, words.of(start, at - start));
    return punctuation(start);
  }

  const char* number(const char* start) {
    const char* at = start + 1;
    while (in_name(*at) || *at == '.' || (*at == '\'' && in_name(at[1])) ||
           ((*at == '+' || *at == '-') && strchr("eEpP", at[-1])))
      ++at;
    const char* suffix = static_cast<const char*>(memchr(start, '_', at - start));
    if (!suffix)
      for (suffix = at; in_name(suffix[-1]) && !is_digit(suffix[-1]);) --suffix;
    return add_suffix(add(start, suffix, LITERAL), at);
  }

  const char* quoted(const char* start, const char* quote) {
    const char* at = quote + 1;
    if (quote > start && quote[-1] == 'R') {
      size_t mark = strcspn(at, "(");
      do {
        if (!(at = strchr(at + 1, ')'))) refuse("a raw string does not end");
      } while (strncmp(at + 1, quote + 1, mark) || at[mark + 1] != '"');
      at += mark + 1;
    } else {
      for (; *at != *quote && *at != '\n' && *at; ++at) at += *at == '\\' && at[1];
      if (*at != *quote) return add(start, at, LITERAL);
    }
    const char* suffix = at = add(start, at + 1, LITERAL);
    while (in_name(*at)) ++at;
    return add_suffix(suffix, at);
  }

  const char* punctuation(const char* at) {
    char first = at[0], second = at[1];
    if (first == ':' && second == ':') return add(at, at + 2, SCOPE);
    if (first == '-' && second == '>') return add(at, at + 2, ARROW);
    if (first == '&' && second == '&') return add(at, at + 2, AND);
    if (first == '|' && second == '|') return add(at, at + 2, LOGICAL);
    if (first == '.' && second == '.' && at[2] == '.') return add(at, at + 3, ELLIPSIS);
    if (first == '<' && second == '=' && at[2] == '>') return add(at, at + 3, OTHER_OPERATOR);
    if ((second == '=' && strchr("<>=!", first)) || (second == first && strchr("<-", first)))
      return add(at, at + 2, OTHER_OPERATOR);
    if ((first == '<' && second == '%') || (first == '/' && (second == '/' || second == '*')) || !first)
      refuse("it has digraphs, comments or null characters");
    if (first == '{' && open_.size && (tokens.last().word == '(' || tokens.last().word == ','))
      note_braces(open_.last());
    if (first == '<') words[tokens.last().word].has_arguments = true;
    if (first == '(' || first == '[' || first == '{') open_.add(tokens.size);
    Word opener = first == ')' ? '(' : first == ']' ? '[' : first == '}' ? '{' : END;
    if (opener && open_.size && tokens[open_.last()].word == opener) tokens[open_[--open_.size]].mate = tokens.size;
    return add(at, at + 1, first);
  }

  void note_braces(Index list) {
    if (tokens[list].word == '(') words[tokens[list - 1 - (tokens[list - 1].word == ')')].word].takes_braces = true;
  }

  const char* directive(const char* start) {
    const char *end = start + strcspn(start, "\n"), *name = start + 1 + strspn(start + 1, " ");
    Directive::Kind kind = Directive::UNKNOWN;
    if (is_digit(*name)) {
      kind = Directive::MARKER;
      if (const void* quote = memchr(name, '"', end - name)) enter(static_cast<const char*>(quote) + 1);
    } else if (starts_with(name, "define ") || starts_with(name, "undef ")) {
      kind = Directive::MACRO;
    } else if (starts_with(name, "pragma ")) {
      kind = kind_of_pragma(name + 6 + strspn(name + 6, " "));
    }
    if (kind == Directive::ATTACHED || kind == Directive::UNKNOWN)
      for (const char* at = name; at < end; ++at) {
        const char* from = at;
        while (in_name(*at)) ++at;
        if (at > from) in_pragmas.add(words.of(from, at - from));
      }
    directives.add({kind, Index(start - data), Index(end - data), tokens.size});
    return end;
  }

  static Directive::Kind kind_of_pragma(const char* text) {
    static const char* const states[] = {"GCC diagnostic",
                                         "GCC visibility",
                                         "GCC push_options",
                                         "GCC pop_options",
                                         "GCC target",
                                         "GCC optimize",
                                         "GCC system_header",
                                         "clang diagnostic",
                                         "clang force_cuda",
                                         "nv_diag",
                                         "diag_",
                                         "pack",
                                         "warning"};
    static const char* const attached[] = {"omp declare simd", "omp parallel",      "omp for",     "omp simd",
                                           "omp atomic",       "omp critical",      "omp barrier", "unroll",
                                           "nounroll",         "GCC unroll",        "GCC ivdep",   "clang loop",
                                           "nv_exec_check",    "hd_warning_disable"};
    for (const char* start : states)
      if (starts_with(text, start)) return Directive::STATE;
    for (const char* start : attached)
      if (starts_with(text, start)) return Directive::ATTACHED;
    return Directive::UNKNOWN;
  }

  void enter(const char* path) {
    if (!source_) source_ = path;
    is_own_ = true;
    if (!strncmp(path, source_, strcspn(source_, "\"") + 1)) return;
    for (const char* library : libraries_) is_own_ = is_own_ && !starts_with(path, library);
  }

  const Vector<const char*>& libraries_;
  const char* source_ = nullptr;
  bool is_own_ = true;
  Vector<Index> open_;
};
