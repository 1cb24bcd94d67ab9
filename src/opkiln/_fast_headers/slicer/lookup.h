// Name lookup that may find too much, and never too little.
#pragma once
#include "outline.h"

// A signal is a fact that declarations wait for, with the level at which it holds. There is one for each word
// ("something that stays has it"), each declaration, and each entry ("a lookup has found this name in this scope").
class Signals {
 public:
  enum Kind { TYPE, OBJECT, FUNCTION };  // A name has one entry as a type, and one as anything else.
  static constexpr Index MOST_ARGUMENTS = 6;
  Vector<Level> levels;
  Vector<Index> risen;

  explicit Signals(const Outline& outline) : scopes_(outline.scopes), word_count_(words.count()) {
    while (levels.size < word_count_ + outline.declarations.size) levels.add(DROPPED);
    while (by_word_.size < word_count_) by_word_.add({});
    while (by_scope_.size < scopes_.count()) by_scope_.add({});
  }

  static Index of_word(Word word) { return word; }
  Index of_declaration(Index index) const { return word_count_ + index; }
  Index of_class(Index scope) { return entry(scope, CLASS, OBJECT); }
  Index of_suffix(Word word) { return entry(0, word, OBJECT); }  // A literal has it.

  Index of_namespace(Index scope) { return entry(scope, NAMESPACE, OBJECT); }  // It is open.
  Index of_virtuals(Index scope) {
    return entry(scope, VIRTUAL, OBJECT);
  }  // The object has this class's table of them.
  // Something that is used calls this name with so many arguments. The highest count stands for more too.
  Index of_call(Word word, Index count) {
    if (!by_word_[word].calls) {
      by_word_[word].calls = levels.size;
      for (Index each = 0; each <= MOST_ARGUMENTS; ++each) levels.add(DROPPED);
    }
    return by_word_[word].calls + (count < MOST_ARGUMENTS ? count : MOST_ARGUMENTS);
  }

  void note_call(Word word, Index fewest = 0, Index most = MOST_ARGUMENTS) {
    for (Index count = fewest;
         by_word_[word].calls && (count <= most || count == fewest) && count <= fewest + MOST_ARGUMENTS; ++count)
      raise(of_call(word, count), USED);
  }

  Index find_entry(Index scope, Word word, Kind kind) const { return entries_.find(scope, 2 * word + (kind != TYPE)); }

  Index entry(Index scope, Word word, Kind kind) {
    Index signal = find_entry(scope, word, kind);
    Vector<Index>* lists = by_word_[word].lists;
    if (!signal) {
      entries_.set(scope, 2 * word + (kind != TYPE), signal = levels.add(DROPPED));
      lists[!scopes_[scope].is_class ? OTHERS : kind == TYPE ? MEMBER_TYPES : MEMBERS].add(signal);
    }
    bool is_listed = lists[FUNCTIONS].size && lists[FUNCTIONS].last() == scope;
    if (kind == FUNCTION && !scopes_[scope].is_class && !is_listed)
      lists[FUNCTIONS].add(scope), by_scope_[scope].functions.add(word);
    return signal;
  }

  void raise(Index signal, Level level) {
    if (signal && levels[signal] < level) levels[signal] = level, risen.add(signal);
  }

  void reset() {
    for (Level& level : levels) level = DROPPED;
    for (ByWord& known : by_word_) memset(known.levels, DROPPED, sizeof known.levels);
    for (ByScope& known : by_scope_) known.is_open = false;
    done_ = {};
    open(GLOBAL);
  }

  // Operators, and functions by their arguments, are found only in a namespace of which something else stays.
  void open(Index index) {
    for (; index && !by_scope_[index].is_open; index = scopes_[index].parent) {
      by_scope_[index].is_open = true;
      if (scopes_[index].is_class) continue;
      raise(find_entry(index, NAMESPACE, OBJECT), USED);
      for (Word word : by_scope_[index].functions)
        raise(find_entry(index, word, FUNCTION), by_word_[word].levels[FUNCTIONS]);
      for (Index import : scopes_[index].imports) open(import);
    }
  }

  void find_member(Word word, Level level) { raise_all(word, MEMBERS, level); }
  void find_member_type(Word word, Level level) { raise_all(word, MEMBER_TYPES, level); }
  void find_outside_classes(Word word, Level level) { raise_all(word, OTHERS, level); }

  void find_by_arguments(Word word, Level level) {
    ByWord& known = by_word_[word];
    if (known.levels[FUNCTIONS] >= level) return;
    known.levels[FUNCTIONS] = level;
    for (Index scope : known.lists[FUNCTIONS])
      if (by_scope_[scope].is_open) raise(find_entry(scope, word, FUNCTION), level);
  }

  void find_by_arguments_near(Index home, Word word, Level level) {
    for (Index scope : by_word_[word].lists[FUNCTIONS])
      if (scopes_.outermost(scope) == scopes_.outermost(home)) raise(find_entry(scope, word, FUNCTION), level);
  }

  void find_anywhere(Word word, Level level) {
    raise(of_word(word), level);
    if (level == USED) note_call(word);
    raise_all(word, MEMBERS, level), raise_all(word, MEMBER_TYPES, level), raise_all(word, OTHERS, level);
  }

  void find_in(Index index, Word word, Level level, bool only_types) {
    const Scope& scope = scopes_[index];
    raise(find_entry(index, word, TYPE), level);
    if (!only_types) raise(find_entry(index, word, OBJECT), level);
    if (scope.has_unknown_base) find_member_type(word, level);
    if (scope.has_unknown_base && !only_types) find_member(word, level);
    if (!scope.imports.size || done_.find(index, 2 * word + only_types) >= level) return;
    done_.set(index, 2 * word + only_types, level);
    for (Index import : scope.imports) find_in(import, word, level, only_types);
  }

 private:
  enum List { MEMBERS, MEMBER_TYPES, OTHERS, FUNCTIONS, LIST_COUNT };  // The last has scopes, the others signals.
  struct ByScope {
    Vector<Word> functions;
    bool is_open;
  };
  struct ByWord {
    Vector<Index> lists[LIST_COUNT];
    Level levels[LIST_COUNT];
    Index calls;
  };

  void raise_all(Word word, List list, Level level) {
    ByWord& known = by_word_[word];
    if (known.levels[list] >= level) return;
    known.levels[list] = level;
    for (Index signal : known.lists[list]) raise(signal, level);
  }

  const Scopes& scopes_;
  Index word_count_;
  PairMap entries_, done_;
  Vector<ByWord> by_word_;
  Vector<ByScope> by_scope_;
};

constexpr const char* CUSTOMIZATIONS =
    "swap iter_swap iter_move begin end rbegin rend size get make_error_code make_error_condition abs sqrt exp log pow";

// Looks up the names in one declaration.
class Mentions {
 public:
  Mentions(const Text& text, const Outline& outline, Signals& signals)
      : text_(text), outline_(outline), signals_(signals) {
    while (local_until_.size < words.count()) local_until_.add(0);
  }

  void find(const Declaration& within, Index from, Index to, Level level) {
    imports_.size = blocks_.size = 0;
    Index enumerator = within.kind == Declaration::ENUM && within.body ? within.body + 1 : 0;
    for (Index at = from; at < to; ++at) {
      Word word = text_[at];
      while (blocks_.size && text_.tokens[blocks_.last()].mate < at) --blocks_.size;
      if (word == '(' || word == '[' || word == '{') blocks_.add(at);
      else if (word == NAMESPACE && text_[at - 1] == USING) import(within, at + 1);
      else if (word == OPERATOR && text_[at - 1] == SCOPE && !outline_.scopes.is_parameter(within, text_[at - 2]))
        open(text_[at - 2]);
      else if (word == ASM) find_in_assembly(at);
      if (word == LITERAL && text_[at - 1] == OPERATOR && at - 1 == within.name) ++at;
      if (!is_name(word) ||
          (at == within.name && !within.is_friend && !within.is_lost && within.kind != Declaration::IMPORT))
        continue;
      if (at == enumerator) {
        enumerator = text_.item_end(at, text_.tokens[within.body].mate) + 1;
        continue;
      }
      if (text_[at - 1] == LITERAL && (text_.tokens[at].is_suffix || text_[at - 2] == OPERATOR))
        signals_.raise(signals_.find_entry(0, word, Signals::OBJECT), level);
      else if (within.is_lost) signals_.find_anywhere(word, level);
      else if (!declares_local(within, at)) find_one(within, at, level);
    }
    for (Word local : locals_) local_until_[local] = 0;
    locals_.size = 0;
  }

 private:
  void open(Word name) {
    for (Index scope : outline_.namespaces(name)) signals_.open(scope);
  }

  void import(const Declaration& within, Index path) {
    Index first = imports_.size, certain = first ? 0 : outline_.scopes.read(within, path).scope;
    if (certain) imports_.add(certain);
    else
      for (Index scope : outline_.namespaces(last_name(path))) imports_.add(scope);
    while (first < imports_.size) signals_.open(imports_[first++]);
  }

  Word last_name(Index at) const {
    while (at < text_.count && text_[at + 1] != ';') ++at;
    return text_[at];
  }

  // Assembly can name a function only in a way that the slicer cannot follow, unless that is by its C name.
  void find_in_assembly(Index at) {
    while (text_[++at] != '(' && at < text_.count) {
    }
    for (++at; text_[at] == LITERAL; ++at)
      for (const char *piece = text_.data + text_.tokens[at].start, *end = piece + text_.tokens[at].length;
           piece < end;) {
        Index length = strcspn(piece, " \t\",()@%$\\:;+");
        if (Word word = words.find(piece, length); is_name(word))
          signals_.raise(signals_.find_entry(GLOBAL, word, Signals::FUNCTION), USED);
        piece += length + 1;
      }
  }

  // Notes a parameter, or a variable at the start of a statement. Later uses of its name then find nothing else.
  bool declares_local(const Declaration& within, Index at) {
    if (within.kind != Declaration::FUNCTION || !blocks_.size) return false;
    Index block = blocks_.last(), until = 0;
    Word before = text_[at - 1], next = text_[at + 1];
    bool follows_type = is_name(before) || before == BUILTIN_TYPE || before == AUTO;
    if (block == within.parameters) {
      bool may_follow_type = before == '&' || before == '*' || before == AND || before == '>' || before == ELLIPSIS;
      if ((follows_type || may_follow_type) && (next == ',' || next == ')' || next == '=') && follows_only_type(at))
        until = within.end;
    } else if (text_[block] == '{' && (next == '=' || next == ';' || next == '{')) {
      bool may_follow_type = next == '=' && (before == '&' || before == '*' || before == '>');
      if ((follows_type || may_follow_type) && follows_only_type(at)) until = text_.tokens[block].mate;
    }
    if (until > local_until_[text_[at]]) local_until_[text_[at]] = until, locals_.add(text_[at]);
    return until;
  }

  // Tells whether a parameter or a statement holds a type and nothing else before this token.
  bool follows_only_type(Index at) const {
    bool has_type = false;
    int depth = 0;
    for (Index limit = at > 64 ? at - 64 : 0; --at > limit;) {
      Word word = text_[at];
      depth += (word == '>') - (word == '<');
      bool is_start = at == blocks_.last() || (!depth && word == (text_[blocks_.last()] == '(' ? ',' : ';'));
      if (is_start) return has_type && !depth;
      bool is_type = is_name(word) || word == BUILTIN_TYPE || word == AUTO || word == VOID;
      has_type |= is_type;
      bool may_be_in_type = word == SCOPE || word == CONST || word == '&' || word == '*' || word == '<' ||
                            word == '>' || word == TYPENAME || word == CONSTEXPR || word == STATIC ||
                            word == ELLIPSIS || (word == AND && text_[blocks_.last()] == '(') ||
                            (depth && (word == ',' || word == LITERAL));
      if (depth < 0 || !(is_type || may_be_in_type)) break;
    }
    return false;
  }

  void find_one(const Declaration& within, Index at, Level level) {
    Word word = text_[at];
    Index link = at - 1 - (text_[at - 1] == TEMPLATE);
    Index after = text_[at + 1] == '<' && text_.opens_angles(at + 1) ? text_.after_angles(at + 1) : 0;
    Word before = text_[link], next = text_[at + 1];
    bool only_types =
        next == SCOPE || is_name(next) || before == CLASS || before == UNION || before == ENUM || before == CONST;
    only_types &= !text_.tokens[at + 1].is_suffix && !words[word].is_concept && at != within.name;
    if (level == USED && !only_types &&
        (at >= local_until_[word] || before == '.' || before == ARROW || before == SCOPE))
      note_call(at);

    if (before == '.' || before == ARROW) {
      signals_.find_member(word, level);
      bool may_be_return_type = before == ARROW && !is_name(text_[link - 1]);
      if (!may_be_return_type && next != SCOPE && text_[after] != SCOPE) return;
    }
    if (before == '.' || before == ARROW || before == '~') signals_.find_member_type(word, level);
    if (before == SCOPE) return find_qualified(within, at, link, level, only_types);
    if ((!only_types && at < local_until_[word]) || outline_.scopes.is_parameter(within, word)) return;
    signals_.raise(Signals::of_word(word), level);
    for (Index scope : imports_) signals_.find_in(scope, word, level, only_types);
    bool is_member = find_unqualified(within, at, level, only_types);
    Index call = next == '<' ? text_.after_angles(at + 1) : at + 1;
    bool is_initialized = within.parameters && within.initializer && at > within.initializer && !blocks_.size;
    if (is_member || is_initialized || only_types || at == within.name || text_[call] != '(' || text_[call + 1] == ')')
      return;
    bool is_class = outline_.scopes.read(within, at).scope;
    for (Index scope : imports_)
      is_class &= !outline_.scopes.declares(scope, word, ANYWHERE, false) && !outline_.scopes[scope].imports.size;
    if (is_class) return;
    // A library that has a function of this name means its own. The trap checks this guess.
    Index home = within.scope;
    while (outline_.scopes[home].is_class) home = outline_.scopes[home].parent;
    bool means_own =
        outline_.scopes.is_standard(home) || (home != GLOBAL && outline_.scopes.declares(home, word, ANYWHERE, false));
    means_own &= !within.is_own && !words.is_among(word, CUSTOMIZATIONS);
    if (means_own) signals_.find_by_arguments_near(home, word, level);
    signals_.find_by_arguments(word, means_own ? DECLARED : level);
  }

  void note_call(Index name) {
    Index open = text_.call_of(name), count = 0, end = text_.tokens[open].mate;
    bool is_object = !open && (text_[name + 1] == '.' || text_[name + 1] == ARROW || text_[name + 1] == '[');
    if (!open) return is_object ? void() : signals_.note_call(text_[name]);
    bool is_exact = true;
    for (Index at = open + 1; at < end; ++count) {
      Index next = text_.item_end(at, end);
      is_exact &= text_[next - 1] != ELLIPSIS && (text_[next - 1] != '>' || next == end);
      for (; at < next; at = text_.after(at)) is_exact &= text_[at] != '<' || text_.opens_angles(at);
      at = next + 1;
    }
    is_exact ? signals_.note_call(text_[name], count, count) : signals_.note_call(text_[name]);
  }

  // Returns whether it has found a member of a class, which ends the lookup altogether.
  bool find_unqualified(const Declaration& within, Index at, Level level, bool only_types) {
    Word word = text_[at];
    bool in_body = within.parameters && within.body && at >= (within.initializer ? within.initializer : within.body);
    for (Index scope = within.scope_at(at); scope; scope = outline_.scopes[scope].parent) {
      const Scope& searched = outline_.scopes[scope];
      // Only a member of this very specialization hides anything.
      bool is_exact = searched.definitions <= 1 ||
                      (!only_types && scope == within.scope && outline_.has_member(within.parent, word));
      if (is_exact && outline_.scopes.declares(scope, word, searched.is_class && in_body ? ANYWHERE : within.begin + 1,
                                               only_types)) {
        if (!searched.is_class) return signals_.find_in(scope, word, level, only_types), false;
        signals_.raise(signals_.find_entry(scope, word, Signals::TYPE), level);
        if (!only_types) signals_.raise(signals_.find_entry(scope, word, Signals::OBJECT), level);
        return !imports_.size && !outline_.scopes.is_unclear(within, word);
      }
      signals_.find_in(scope, word, level, only_types);
    }
    return false;
  }

  // `link` is the `::` before the name.
  void find_qualified(const Declaration& within, Index at, Index link, Level level, bool only_types) {
    Word word = text_[at];
    signals_.raise(Signals::of_word(word), level);
    Index start = path_start(link), scope = start && !imports_.size ? outline_.scopes.read(within, start, at).scope : 0;
    if (scope && (!outline_.scopes[scope].is_class || outline_.scopes[scope].definitions)) {
      signals_.find_in(scope, word, level, only_types);
    } else {
      for (Index named : outline_.namespaces(text_[link - 1])) signals_.find_in(named, word, level, only_types);
      signals_.find_member_type(word, level);
      if (!only_types) signals_.find_member(word, level);
      signals_.find_in(GLOBAL, word, is_name(text_[link - 1]) && is_joined(link) ? DROPPED : level, only_types);
    }
  }

  bool is_joined(Index at) const {
    return text_.tokens[at - 1].start + text_.tokens[at - 1].length == text_.tokens[at].start;
  }

  // Returns the first token of the qualified name that has this `::`, or 0 if that is not certain.
  Index path_start(Index link) const {
    for (int parts = 0; parts < 16; ++parts) {
      Index at = link - 1;
      if (text_[at] == '>' || text_[at] == ')' || (is_name(text_[at]) && !is_joined(link))) {
        at = is_joined(link) && text_[at] == '>' ? template_name(at) : 0;
        if (!at) return 0;
      } else if (!is_name(text_[at])) {
        return link;
      }
      link = at - 1 - (text_[at - 1] == TEMPLATE);
      if (text_[link] != SCOPE) return text_[link] == '.' || text_[link] == ARROW ? 0 : at;
    }
    return 0;
  }

  // Returns the name before the template arguments that close at this token, or 0.
  Index template_name(Index close) const {
    for (Index at = close - 1; at > 1 && at + 256 > close && text_[at] != ';'; --at)
      if (text_[at] == '<' && text_.opens_angles(at) && text_.after_angles(at) == close + 1)
        return is_name(text_[at - 1]) ? at - 1 : 0;
    return 0;
  }

  const Text& text_;
  const Outline& outline_;
  Signals& signals_;
  Vector<Word> locals_;
  Vector<Index> imports_, blocks_, local_until_;
};
