// Reads all declarations of a text, down to the members of classes. Bodies stay unread.
#pragma once
#include "scopes.h"

class Outline {
 public:
  Vector<Declaration> declarations;  // In the text's order. The first is unused.
  Scopes scopes;
  Vector<Index> top_level;  // The tokens at which a declaration or namespace starts outside all braces.

  // A namespace that is opened again, and does nothing but hold these declarations.
  struct Block {
    Index begin, end, first, following;
  };
  Vector<Block> blocks;  // In the text's order. One without `end` is not such.

  explicit Outline(const Text& text) : scopes(text, declarations), text_(text) {
    declarations.reserve(text.count / 16);
    declarations.add({});
    while (namespaces_.size < words.count()) namespaces_.add({});
    Declaration place = {};
    place.scope = GLOBAL;
    read(1, text.count, place, 0);
  }

  // Returns every namespace of this name.
  const Vector<Index>& namespaces(Word name) const { return namespaces_[name]; }
  bool has_member(Index declaration, Word name) const { return members_.find(declaration, name); }

 private:
  static constexpr int DEEPEST = 256;

  // `place` holds what its declarations have in common.
  void read(Index at, Index limit, const Declaration& place, int depth) {
    if (depth > DEEPEST) refuse("its namespaces and classes are nested more than 256 deep");
    while (at < limit) {
      if (!depth) top_level.add(at);
      Word word = text_[at], next = text_[at + 1];
      if (word == ';') ++at;
      else if (word == ACCESS && next == ':') at += 2;
      else if (word == USING && next == NAMESPACE) at = read_directive(at + 2, place);
      else if (word == NAMESPACE && text_[at + 2] == '=') at = read_namespace_alias(at + 1, place);
      else if (word == NAMESPACE || (word == INLINE && next == NAMESPACE)) at = read_namespace(at, place, depth);
      else if (word == EXTERN && next == LITERAL && text_[at + 2] == '{') {
        Declaration inner = place;
        inner.has_c_linkage = text_.tokens[at + 1].length == 3;
        read(at + 3, text_.tokens[at + 2].mate, inner, depth + 1);
        at = text_.after(at + 2);
      } else at = read_declaration(at, limit, place, depth);
    }
  }

  Index read_directive(Index at, const Declaration& place) {
    ++changes_of_scope_;
    Scopes::Path used = scopes.read(place, at);
    if (used.scope) add_once(scopes[place.scope].imports, used.scope);
    else
      for (Index scope : namespaces_[text_[used.name]]) add_once(scopes[place.scope].imports, scope);
    return used.end;
  }

  Index read_namespace_alias(Index at, const Declaration& place) {
    ++changes_of_scope_;
    Scopes::Path meant = scopes.read(place, at + 2);
    scopes.declare_type(place.scope, text_[at], at, meant.scope, true);
    for (Index count = namespaces_[text_[meant.name]].size; count--;)
      add_once(namespaces_[text_[at]], namespaces_[text_[meant.name]][count]);
    return meant.end;
  }

  Index read_namespace(Index at, Declaration place, int depth) {
    bool is_inline = false, is_named = false;
    Index block = blocks.add({at, 0, declarations.size}), changes = changes_of_scope_;
    for (; at < text_.count && text_[at] != '{'; at = text_.after(at)) {
      Word word = text_[at];
      if (word == ';') return at;
      is_inline |= word == INLINE;
      for (Index inner = at; inner < text_.after(at); ++inner)
        place.is_hidden |= starts_with(text_.data + text_.tokens[inner].start, "\"hidden\"");
      if (!is_name(word)) continue;
      if (!children_.find(place.scope, word)) {
        Index scope = is_inline ? place.scope : scopes.add({word, place.scope});
        ++changes_of_scope_;
        children_.set(place.scope, word, scope);
        scopes.declare_type(place.scope, word, at, scope, false);
        namespaces_[word].add(scope);
      }
      place.scope = children_.find(place.scope, word);
      is_named = true, is_inline = false;
    }
    place.is_internal |= !is_named;
    changes_of_scope_ += !is_named;
    read(at + 1, text_.tokens[at].mate, place, depth + 1);
    if (changes == changes_of_scope_ && !text_.tokens[at].is_own && text_.after(at) <= text_.count)
      blocks[block].end = text_.after(at), blocks[block].following = declarations.size;
    return text_.after(at);
  }

  Index read_declaration(Index at, Index limit, const Declaration& place, int depth) {
    Word owner = place.parent ? declarations[place.parent].word : END;
    note_parameters(at);
    Declaration found = DeclarationReader(text_, at, limit, place.parent && !owner ? CLASS : owner).read();
    found.parent = place.parent, found.scope = found.outer_scope = place.scope;
    found.in_template = place.in_template, found.is_internal = place.is_internal, found.is_hidden = place.is_hidden;
    found.is_lost = place.is_lost || found.kind == Declaration::UNKNOWN;
    found.has_c_linkage |= place.has_c_linkage;
    for (Index token = found.begin; token < found.end && !found.is_own; ++token)
      found.is_own = text_.tokens[token].is_own;
    if (found.is_qualified() && !found.is_friend && found.kind != Declaration::IMPORT) {
      Index meant = scopes.read(found, found.path, found.name).scope;
      if (meant) found.scope = meant;
      else found.is_lost = true;
      found.is_inline |= inline_members_.find(meant, found.word) && !other_members_.find(meant, found.word);
    }
    if (!found.is_friend) declare(found);
    Index index = declarations.add(found);
    if (found.kind == Declaration::CLASS && found.body) read_members(found, index, depth);
    else note_local_types(found);
    declarations[index].following = declarations.size;
    return found.end;
  }

  // Calls `each` with the token of each name that the `<...>` at `at` declares.
  template <class Each>
  void for_parameters(Index at, Each each) const {
    for (bool in_default = false; ++at < text_.count && text_[at] != '>' && text_[at] != ';';) {
      Word word = text_[at], before = text_[at - 1], next = text_[at + 1];
      in_default = word == '=' || (in_default && word != ',');
      bool follows_type = before != '<' && before != ',' && before != SCOPE && before != CONST;
      if (!in_default && is_name(word) && follows_type && (next == ',' || next == '>' || next == '=')) each(at);
      Index after = word == '<' && text_.opens_angles(at) ? text_.after_angles(at) : 0;
      at = (after ? after : text_.after(at)) - 1;
    }
  }

  void note_parameters(Index begin) {
    Declaration of = {};
    of.begin = begin;
    for (Index at = begin; at && text_[at] == TEMPLATE && text_[at + 1] == '<'; at = text_.after_angles(at + 1))
      for_parameters(at + 1, [&](Index name) {
        scopes.declare_parameter(of, text_[name]);
        words[text_[name]].is_template |= text_[name - 1] == CLASS && text_[name - 2] == '>';
      });
  }

  // Notes the types that a body declares, or something that was not understood.
  void note_local_types(const Declaration& each) {
    bool is_known = each.kind != Declaration::UNKNOWN && !(each.is_typedef && each.has_declarators);
    auto note = [&](Index at) {
      if (is_known) scopes.declare_local(each, text_[at]);
      else words[text_[at]].is_unclear = true;
    };
    for (Index at = is_known ? each.head + 1 : each.begin; at < each.end; ++at) {
      Word word = text_[at], next = text_[at + 1], third = text_[at + 2];
      bool defines =
          (word == CLASS || word == UNION || word == ENUM) && (third == '{' || third == ':' || third == FINAL);
      if (defines || ((word == USING || word == NAMESPACE) && third == '=')) note(at + 1);
      if (word == NAMESPACE && third == '=') read_local_namespace_alias(at + 1);
      if (word == ']' && next == '<') for_parameters(at + 1, note);
      if (word != TYPEDEF && !(word == USING && next != NAMESPACE && third != '=')) continue;
      for (Index inner = at; inner < each.end && text_[inner] != ';'; inner = text_.after(inner)) {
        if (text_[inner] == '<' && text_.after_angles(inner)) inner = text_.after_angles(inner) - 1;
        if (text_[inner + 1] == ';' || text_[inner + 1] == ',') note(inner);
      }
    }
  }

  void read_local_namespace_alias(Index name) {
    Index last = name;
    while (last < text_.count && text_[last + 1] != ';') ++last;
    for (Index count = namespaces_[text_[last]].size; count--;)
      add_once(namespaces_[text_[name]], namespaces_[text_[last]][count]);
  }

  void declare(Declaration& found) {
    Scope& owner = scopes[found.scope];
    if (found.is_virtual && !found.is_structor) scopes.declare_virtual(found.scope, found.word);
    if (found.parent)
      owner.has_key_function |=
          found.is_virtual && !found.body && !found.is_defaulted && !found.is_inline && !found.in_template;
    else
      owner.defines_virtuals |=
          found.parameters && (text_[found.name - 1] == '~' || scopes.may_be_virtual(found.scope, found.word));
    owner.converts |= found.kind == Declaration::UNKNOWN || found.kind == Declaration::IMPORT;
    if (found.is_structor && found.parameters && found.parent && text_[found.name - 1] != '~')
      note_constructor(found, owner);
    if (found.kind == Declaration::CLASS || found.kind == Declaration::ENUM) declare_class(found);
    if (!is_name(found.word) || found.is_structor || found.is_guide || found.is_literal ||
        (found.is_qualified() && found.kind != Declaration::IMPORT))
      return;
    words[found.word].is_template |= found.is_template;
    if (found.parent) members_.set(found.parent, found.word, 1);
    if (found.parent && found.parameters && !found.body)
      (found.is_inline ? inline_members_ : other_members_).set(found.scope, found.word, 1);
    words[found.word].is_value |=
        !found.parent && (found.kind == Declaration::FUNCTION || found.kind == Declaration::VARIABLE);
    if (found.kind == Declaration::ALIAS) declare_alias(found);
    else if (found.kind == Declaration::IMPORT) declare_import(found);
    else if (found.kind == Declaration::FUNCTION || found.kind == Declaration::VARIABLE)
      scopes.declare_value(found.scope, found.word, found.end);
  }

  void declare_class(Declaration& found) {
    found.inner_scope = found.is_lost || !found.word ? 0 : scopes.own_type(found.scope, found.word);
    if (!found.inner_scope) {
      found.is_lost |= found.arguments || found.is_qualified();
      found.inner_scope = scopes.add({found.word, found.scope, true});
      if (found.word && !found.is_lost)
        scopes.declare_type(found.scope, found.word, found.name, found.inner_scope, false);
    }
    Scope& declared = scopes[found.inner_scope];
    declared.is_instantiated |= found.is_instantiation && !found.is_extern;
    if (!found.body) return;
    ++declared.definitions;
    found.for_leaked_enumerators(text_, [&](Index at) {
      scopes.declare_value(found.scope, text_[at], at);
      words[text_[at]].is_value |= !found.parent;
    });
    for (Index at = text_.after(found.body); at < found.end && found.is_typedef; ++at)
      if (is_name(text_[at]) && text_[at + 1] != '(' && text_[at - 1] != '(')
        scopes.declare_type(found.scope, text_[at], at, text_[at] == found.word ? found.inner_scope : 0, true);
  }

  void declare_alias(const Declaration& found) {
    bool is_using = text_[found.head] == USING;
    Index start = is_using ? found.name + 2 : found.head + 1;
    Scopes::Path meant = scopes.read(found, start + (text_[start] == TYPENAME || text_[start] == CLASS));
    bool is_plain = meant.end == (is_using ? found.end - 1 : found.name) && (is_using || text_[found.name + 1] == ';');
    scopes.declare_type(found.scope, found.word, found.end, is_plain ? meant.scope : 0, true);
  }

  void declare_import(const Declaration& found) {
    Scopes::Path meant = scopes.read(found, found.path);
    if (found.parent && found.word == found.qualifier) return;  // constructors
    // If it is not known to be a type, it must not hide one from a lookup of types alone.
    if (meant.scope) return scopes.declare_type(found.scope, found.word, found.end, meant.scope, meant.is_alias);
    scopes.declare_value(found.scope, found.word, found.end);
    scopes.declare_import(found.scope, found.word);
  }

  void read_members(Declaration inner, Index index, int depth) {
    for (Index at = inner.bases; at && at < inner.body; ++at) {
      while (text_[at + 1] == ACCESS || text_[at + 1] == VIRTUAL) ++at;
      Scopes::Path base = scopes.read(inner, at + 1);
      if (scopes[base.scope].is_class) add_once(scopes[inner.inner_scope].imports, base.scope);
      else scopes[inner.inner_scope].has_unknown_base = true;
      for (at = base.end; at < inner.body && text_[at] != ',';) at = text_.after(at);
      --at;
    }
    inner.scope = inner.inner_scope, inner.parent = index;
    inner.in_template |= inner.is_template, inner.has_c_linkage = false;
    read(inner.body + 1, text_.tokens[inner.body].mate, inner, depth + 1);
  }

  void note_constructor(const Declaration& found, Scope& owner) const {
    Index at = found.parameters + 1, end = text_.tokens[found.parameters].mate, second = text_.item_end(at, end);
    at += text_[at] == CONST;
    bool copies = text_[at] == found.word && (text_[at + 1] == '&' || text_[at + 1] == AND) && second == end;
    Index third = text_.item_end(second + 1, end);
    bool takes_one = at < end && (second == end || text_.has('=', second, third) || text_.has(ELLIPSIS, second, third));
    ++owner.constructors;
    owner.takes_lists |= !found.is_explicit && !copies;
    owner.converts |= !found.is_explicit && !copies && takes_one;
  }

  static void add_once(Vector<Index>& list, Index item) {
    for (Index each : list)
      if (each == item) return;
    list.add(item);
  }

  const Text& text_;
  PairMap children_, members_, inline_members_, other_members_;
  Index changes_of_scope_ = 0;  // Counts what must stay of a namespace, even with no declaration left in it.
  Vector<Vector<Index>> namespaces_;
};
