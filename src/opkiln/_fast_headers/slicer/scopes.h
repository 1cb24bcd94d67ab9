// Namespaces and classes, and which of them a qualified name stands for where that is certain.
#pragma once
#include "declaration.h"

// A namespace with those inline in it, an enumeration, or a class with its specializations.
struct Scope {
  Word name;
  Index parent;
  bool is_class;
  Vector<Index> imports;  // The namespaces that it uses, or its bases.
  Index definitions;
  bool has_unknown_base, is_instantiated;
  bool has_key_function, defines_virtuals;  // With the first and not the second, its table of virtuals is elsewhere.
  bool converts;                            // Some other type may convert to this class.
  bool takes_lists;                         // A list in braces may.
  Index constructors;
};

constexpr Index GLOBAL = 1;
constexpr Index ANYWHERE = ~0u;  // As a token: after every declaration.

class Scopes {
 public:
  // A qualified name, such as a::b<c>::d.
  struct Path {
    Index name, end;  // Its last name's token, and the token after it all.
    Index scope;      // What it stands for, or 0 if that is not a class or namespace, or not certain.
    bool is_alias;
  };

  Scopes(const Text& text, const Vector<Declaration>& declarations) : text_(text), declarations_(declarations) {
    scopes_.add({}), scopes_.add({}), meanings_.add({});
  }

  Scope& operator[](Index index) const { return scopes_[index]; }
  Index count() const { return scopes_.size; }
  Index add(const Scope& scope) { return scopes_.add(scope); }

  // `meant` is 0 for a type of which nothing is known.
  void declare_type(Index scope, Word word, Index at, Index meant, bool is_alias) {
    words[word].is_type = true;
    words[word].is_member_type |= scopes_[scope].is_class;
    if (Index known = types_.find(scope, word)) meanings_[known].scope *= meanings_[known].scope == meant;
    else types_.set(scope, word, meanings_.add({meant, at, is_alias}));
  }

  void declare_value(Index scope, Word word, Index at) {
    if (!values_.find(scope, word)) values_.set(scope, word, at);
  }

  void declare_parameter(const Declaration& of, Word word) {
    parameters_.set(of.begin, word, 1), words[word].is_parameter = true;
  }
  void declare_import(Index scope, Word word) { imports_.set(scope, word, 1); }
  void declare_virtual(Index scope, Word word) { virtuals_.set(scope, word, 1), words[word].is_virtual = true; }

  // Tells whether a function of this name in this class may be virtual, though it need not say so.
  bool may_be_virtual(Index scope, Word word, int depth = 0) const {
    if (!words[word].is_virtual) return false;
    bool may = virtuals_.find(scope, word) || scopes_[scope].has_unknown_base || depth > 8;
    for (Index base : scopes_[scope].imports) may = may || (base != scope && may_be_virtual(base, word, depth + 1));
    return may;
  }

  void declare_local(const Declaration& in, Word word) { locals_.set(in.begin, word, 1); }

  // Tells whether a name may have a meaning here that the outline does not show.
  bool is_unclear(const Declaration& within, Word word) const {
    return words[word].is_unclear || locals_.find(within.begin, word);
  }

  Index outermost(Index scope) const {
    return scopes_[scope].parent > GLOBAL ? outermost(scopes_[scope].parent) : scope;
  }
  bool is_standard(Index scope) const {
    return scopes_[outermost(scope)].name == STD || scopes_[outermost(scope)].name == GNU_CXX;
  }

  Index own_type(Index scope, Word word) const { return meanings_[types_.find(scope, word)].scope; }

  bool declares(Index scope, Word word, Index before, bool only_types) const {
    Index type = meanings_[types_.find(scope, word)].at, value = only_types ? 0 : values_.find(scope, word);
    return (type && type < before) || (value && value < before);
  }

  bool is_own_parameter(const Declaration& of, Word word) const { return parameters_.find(of.begin, word); }

  bool is_parameter(const Declaration& within, Word word) const {
    if (!words[word].is_parameter) return false;
    return is_own_parameter(within, word) || (within.parent && is_parameter(declarations_[within.parent], word));
  }

  // Reads the name that starts at `at`, or its part before the token `stop`, as the text before `before` gives it
  // meaning.
  Path read(const Declaration& within, Index at, Index stop = ANYWHERE, Index before = 0) const {
    Path path = {0, at, text_[at] == SCOPE ? GLOBAL : 0};
    before = before ? before : at;
    bool is_first = !path.scope;
    for (at += !is_first; is_name(text_[at]) && at < stop; at += 1 + (text_[at + 1] == TEMPLATE), is_first = false) {
      Word word = text_[path.name = at++];
      if (text_[at] == '<' && text_.after_angles(at)) at = text_.after_angles(at);
      bool only_types = text_[at] == SCOPE;
      Meaning found = is_first     ? find_unqualified(within, word, path.name, before, only_types)
                      : path.scope ? find_in(path.scope, word, before, only_types, 0)
                                   : Meaning{};
      // Another specialization may have another member of that name, but a declaration cannot be of an inherited one.
      if (!is_first && scopes_[path.scope].definitions > 1 && stop != within.name) found = {};
      path = {path.name, at, found.scope, found.is_alias};
      if (!only_types) break;
    }
    return path;
  }

 private:
  struct Meaning {
    Index scope, at;  // `at` is 0 if nothing was found.
    bool is_alias;
  };
  static constexpr Meaning UNCERTAIN = {0, 1, false};

  Meaning find_unqualified(const Declaration& within, Word word, Index at, Index before, bool only_types) const {
    if (within.is_lost || is_unclear(within, word) || is_parameter(within, word)) return UNCERTAIN;
    Meaning imported = {};
    for (Index scope = within.scope_at(at); scope; scope = scopes_[scope].parent) {
      Meaning found = find_in(scope, word, scopes_[scope].is_class ? ANYWHERE : before, only_types, 0);
      if (!found.at) continue;
      if (imported.at && imported.scope != found.scope) return UNCERTAIN;
      // The names of a namespace in use appear further out than the directive stands.
      if (scopes_[scope].is_class || declares(scope, word, before, only_types)) return found;
      imported = found;
    }
    return imported;
  }

  Meaning find_in(Index index, Word word, Index before, bool only_types, int depth) const {
    const Scope& scope = scopes_[index];
    if (Index value = only_types ? 0 : values_.find(index, word); value && value < before) return UNCERTAIN;
    if (imports_.find(index, word)) return UNCERTAIN;
    Meaning found = meanings_[types_.find(index, word)];
    if (found.at && found.at < before) return found.is_alias && scope.definitions > 1 ? UNCERTAIN : found;
    if (scope.is_class && scope.name == word) return {index, 1, false};
    if (scope.has_unknown_base && words[word].is_member_type) return UNCERTAIN;
    if (!depth) ++search_;
    found = {};
    for (Index import : scope.imports) {
      if (import == index || searched_.find(import, 0) == search_) continue;
      searched_.set(import, 0, search_);
      Meaning other = find_in(import, word, before, only_types, depth + 1);
      if (other.at && ((found.at && found.scope != other.scope) || scope.definitions > 1)) return UNCERTAIN;
      if (other.at) found = other;
    }
    return found;
  }

  const Text& text_;
  const Vector<Declaration>& declarations_;
  Vector<Scope> scopes_;
  Vector<Meaning> meanings_;
  PairMap types_, values_, parameters_, locals_, imports_, virtuals_;
  mutable PairMap searched_;
  mutable Index search_ = 0;
};
