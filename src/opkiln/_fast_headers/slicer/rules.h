// Says for each declaration what it waits for.
#pragma once
#include "lookup.h"

struct Condition {
  enum Role : uint8_t {
    NAMED,     // It stays at the highest level of these, if it has any,
    REQUIRED,  // but at no higher level than any of these,
    LIKELY,    // and it loses its body unless all of these are used,
    CALLED,    // and one of these, if it has any. These two are guesses, which the trap checks.
  } role;
  Index signal;
};

struct Rule {
  Index first, last;  // In `conditions`.
  Index entry;        // Of its own name.
  Level least, most;
};

class Rules {
 public:
  Vector<Condition> conditions;
  Vector<Rule> rules;  // One for each declaration.

  Rules(const Text& text, Outline& outline, Signals& signals)
      : text_(text), all_(outline.declarations), scopes_(outline.scopes), signals_(signals) {
    for (Index at = 1; at < text.count; ++at)
      if (text[at] == OPERATOR && text[at - 1] == SCOPE) qualified_operators_.set(text[at - 2], spelling(at + 1), 1);
    signals_.of_virtuals(GLOBAL);
    rules.add({});
    for (Index index = 1; index < all_.size; ++index) {
      rule_ = {conditions.size, 0, 0, DROPPED, USED};
      make_rule(all_[index]);
      rule_.last = conditions.size;
      rules.add(rule_);
    }
  }

 private:
  void add(Condition::Role role, Index signal) { conditions.add({role, signal}); }
  Index spelling(Index at) const { return text_.data[text_.tokens[at].start] + 256 * text_.tokens[at].length; }

  void make_rule(const Declaration& each) {
    Scope& scope = scopes_[each.scope];
    if (each.parent) add(Condition::REQUIRED, signals_.of_declaration(each.parent));
    else if (scope.is_class) add(Condition::REQUIRED, signals_.of_class(each.scope));
    else if (each.is_operator || each.kind == Declaration::ASSERTION)
      add(Condition::REQUIRED, signals_.of_namespace(each.scope));
    if (each.inner_scope) signals_.of_class(each.inner_scope), signals_.of_virtuals(each.inner_scope);

    if (each.is_friend) return rule_for_friend(each);
    if (each.is_instantiation && each.is_extern) rule_for_extern_template(each);
    if (Index after = each.arguments ? text_.after_angles(each.arguments) : 0)
      classes_in(each, each.arguments + 1, after - 1, Condition::REQUIRED);
    Index first = conditions.size;
    switch (each.kind) {
      case Declaration::UNKNOWN: break;
      case Declaration::ASSERTION: rule_for_assertion(each); break;
      case Declaration::FUNCTION: scope.is_class ? rule_for_method(each) : rule_for_function(each); break;
      case Declaration::VARIABLE: rule_for_variable(each); break;
      case Declaration::IMPORT: rule_for_import(each); break;
      default: rule_for_type(each);
    }
    if (!each.parent && conditions.size > first && conditions[first].role == Condition::NAMED)
      named_by_what_it_adds(each);
    if (scope.is_instantiated) {  // An explicit instantiation makes all members.
      conditions.size = first;
      scopes_[each.inner_scope].is_instantiated |= each.kind == Declaration::CLASS;
    }
  }

  void named(const Declaration& each, Signals::Kind kind) {
    add(Condition::NAMED, rule_.entry = signals_.entry(each.scope, each.word, kind));
  }

  void named_by_what_it_adds(const Declaration& each) {
    // `struct X* f();` declares X too.
    for (Index at = each.head; at < (each.body ? each.body : each.end); ++at) {
      bool is_elaborated =
          (text_[at] == CLASS || text_[at] == UNION) && is_name(text_[at + 1]) && text_[at + 2] != SCOPE;
      if (is_elaborated && !scopes_.read(each, at + 1, ANYWHERE, each.end).scope && at + 1 != each.name)
        add(Condition::NAMED, signals_.entry(each.scope, text_[at + 1], Signals::TYPE));
      else if (is_elaborated && !signals_.find_entry(each.scope, text_[at + 1], Signals::TYPE) && each.scope == GLOBAL)
        add(Condition::NAMED, signals_.entry(each.scope, text_[at + 1], Signals::TYPE));
    }
    // A class may define a function that is declared outside it, and called without it.
    for (const Declaration* member = &each + 1; member < all_.begin() + each.following; ++member) {
      bool defines = member->is_friend && member->parameters && member->body && is_name(member->word);
      if (defines && member->parent == Index(&each - all_.begin()) &&
          !text_.has(all_[member->parent].word, member->parameters, text_.after(member->parameters)))
        add(Condition::NAMED, signals_.entry(each.scope, member->word, Signals::FUNCTION));
    }
  }

  // It checks only what is in use.
  void rule_for_assertion(const Declaration& each) {
    rule_.most = DECLARED;
    for (Index at = each.begin; at < each.end && !each.parent; ++at)
      if (words[text_[at]].is_type && is_name(text_[at]) && text_[at + 1] != SCOPE && text_[at + 1] != '<')
        add(Condition::REQUIRED, Signals::of_word(text_[at]));
  }

  void rule_for_extern_template(const Declaration& each) {
    rule_.most = DECLARED;
    for (Index at = each.head; at < each.end; ++at)
      if (is_name(text_[at]) && text_[at - 1] != SCOPE) classes_in(each, at, at + 1, Condition::REQUIRED);
  }

  void rule_for_import(const Declaration& each) {
    if (each.is_operator) return void(rule_.most = DECLARED);
    if (each.parent) rule_.least = DECLARED;  // In a class it may change access, or inherit constructors.
    named(each, Signals::FUNCTION);
    add(Condition::NAMED, signals_.entry(each.scope, each.word, Signals::TYPE));
    rule_.entry = 0;
  }

  void rule_for_variable(const Declaration& each) {
    if (each.has_declarators) return;
    if (!each.parent || each.is_static) return named(each, Signals::OBJECT);
    rule_.entry = signals_.entry(each.scope, each.word, Signals::OBJECT);
    bool is_plain = !each.initializer || text_[each.initializer + 1] == OTHER_KEYWORD;  // such as nullptr
    if (each.is_pointer && is_plain) add(Condition::LIKELY, rule_.entry);
  }

  void rule_for_type(const Declaration& each) {
    bool holds_data = each.parent && !each.is_typedef && each.kind == Declaration::CLASS && !each.word;
    if (holds_data ||
        (each.has_declarators && (each.kind == Declaration::ALIAS || (each.parent && !each.is_typedef)))) {
      rule_.entry = signals_.entry(each.scope, each.word, Signals::TYPE);
      return;
    }
    if (each.word) named(each, Signals::TYPE);
    each.for_leaked_enumerators(
        text_, [&](Index at) { add(Condition::NAMED, signals_.entry(each.scope, text_[at], Signals::OBJECT)); });
    for (Index at = text_.after(each.body); each.body && at < each.end; ++at)
      if (is_name(text_[at]))
        add(Condition::NAMED, signals_.entry(each.scope, text_[at], each.is_typedef ? Signals::TYPE : Signals::OBJECT));
  }

  void rule_for_function(const Declaration& each) {
    Index key = each.is_operator ? ~spelling(each.name + 1) : each.word;
    // One of a name stays, so that a template which has the name can still be parsed.
    bool is_needed = !each.is_guide && !first_functions_.find(each.scope, key);
    first_functions_.set(each.scope, key, 1);
    if (each.is_operator) is_needed &= qualified_operators_.find(scopes_[each.scope].name, ~key);
    else if (each.is_literal) add(Condition::NAMED, signals_.of_suffix(each.word));
    else named(each, each.is_guide ? Signals::TYPE : Signals::FUNCTION);
    // The compiler's built-in functions take attributes from these, such as that a vector form exists.
    if (each.has_c_linkage && !each.body && is_like_c_library(each.word)) rule_.least = DECLARED;
    conditions_of_parameters(each, !is_needed);
  }

  static bool is_like_c_library(Word word) {
    return strspn(words[word].text, "abcdefghijklmnopqrstuvwxyz0123456789_") == words[word].length;
  }

  void rule_for_method(const Declaration& each) {
    if (!each.is_structor && !each.is_operator) {
      rule_.entry = signals_.entry(each.scope, each.word, Signals::FUNCTION);
      if (scopes_.may_be_virtual(each.scope, each.word) && !(each.is_template && each.parent))
        return rule_for_virtual(each);
      add(Condition::NAMED, rule_.entry);
    }
    if (!each.is_virtual) conditions_of_parameters(each, false);
  }

  void rule_for_virtual(const Declaration& each) {
    add(Condition::NAMED, rule_.entry);
    if (each.body)
      add(Condition::NAMED, signals_.of_virtuals(each.scope)), add(Condition::NAMED, signals_.of_virtuals(GLOBAL));
    rule_.least = DECLARED;
  }

  void rule_for_friend(const Declaration& each) {
    if (!text_.has('{', each.begin, each.end)) rule_.most = DECLARED;
    if (each.parameters) {
      if (is_name(each.word) && !each.qualifier) add(Condition::NAMED, Signals::of_word(each.word));
      conditions_of_parameters(each, false);
    } else if (each.name && each.kind == Declaration::CLASS) {
      Index befriended = scopes_.read(each, each.path).scope;
      if (scopes_[befriended].is_class) add(Condition::REQUIRED, signals_.of_class(befriended));
      else if (!words[each.word].is_parameter && !each.qualifier && text_[each.name - 1] == CLASS)
        add(Condition::REQUIRED, Signals::of_word(each.word));
    }
  }

  // Adds a condition for each class that these types are made of. What is only computed from a class does not count.
  void classes_in(const Declaration& each, Index at, Index end, Condition::Role role, int depth = 0) {
    while (at < end && depth < 16) {
      while (text_[at] == CONST || text_[at] == SPECIFIER || text_[at] == CLASS) ++at;
      Scopes::Path type = scopes_.read(each, at);
      if (scopes_[type.scope].is_class && text_[type.end] != '(' && text_[type.end] != '{' &&
          text_[type.end] != SCOPE) {
        add(role, signals_.of_class(type.scope));
        if (text_[type.name + 1] == '<' && !type.is_alias)
          classes_in(each, type.name + 2, type.end - 1, role, depth + 1);
      }
      at = text_.item_end(type.end, end) + 1;
    }
  }

  // A definition apart from its declaration lacks the default arguments, so only an earlier one can tell the fewest.
  void conditions_of_calls(const Declaration& each) {
    Index fewest = 0, most = 0;
    for (Index at = each.parameters + 1, end = text_.tokens[each.parameters].mate, next; at < end; at = next + 1) {
      next = text_.item_end(at, end);
      bool is_pack = text_.has(ELLIPSIS, at, next) || text_.has('<', at, next) != text_.has('>', at, next);
      fewest += !is_pack && !text_.has('=', at, next) && !(text_[at] == VOID && next == at + 1);
      most += is_pack ? Signals::MOST_ARGUMENTS : 1;
    }
    if (Index earlier = fewest_arguments_.find(rule_.entry, most); earlier && earlier - 1 < fewest)
      fewest = earlier - 1;
    fewest_arguments_.set(rule_.entry, most, fewest + 1);
    for (Index count = fewest; count <= most && (count == fewest || count <= Signals::MOST_ARGUMENTS); ++count)
      add(Condition::CALLED, signals_.of_call(each.word, count));
  }

  // A function cannot be called with an object of a class that nothing names, unless something converts to that.
  void conditions_of_parameters(const Declaration& each, bool may_drop) {
    if (rule_.entry && !each.is_guide && !each.is_literal) conditions_of_calls(each);
    for (Index at = each.parameters + 1, end = text_.tokens[each.parameters].mate, next; at < end; at = next + 1) {
      next = text_.item_end(at, end);
      Scopes::Path type = scopes_.read(each, at + (text_[at] == CONST));
      bool is_const = text_[at] == CONST || text_[type.end] == CONST;
      Word follows = text_[type.end + (text_[type.end] == CONST)];
      if (!scopes_[type.scope].is_class || follows == '*' || text_.has('=', at, next) ||
          text_.has(ELLIPSIS, type.end, next))
        continue;
      bool is_deduced = false;
      for (Index inner = type.name + 2;
           inner < type.end && !type.is_alias && !(each.qualifier && scopes_[each.scope].is_class); ++inner)
        is_deduced |= scopes_.is_own_parameter(each, text_[inner]) && text_[inner + 1] != SCOPE;
      const Scope& taken = scopes_[type.scope];
      bool may_be_list = each.is_structor ? taken.takes_lists || !taken.constructors : may_take_braces(each);
      bool is_certain =
          (follows == '&' && !is_const) || (!may_be_list && (is_deduced || (each.is_operator && !taken.converts)));
      // Among many constructors, an argument that converts to one would convert to others too.
      bool is_crowded = each.is_structor && scopes_[each.scope].constructors > 12 && text_[type.name + 1] == '<';
      bool is_bracket = text_[each.name + 1] == '(' || text_[each.name + 1] == '[';
      if (is_certain) classes_in(each, at, type.end, may_drop ? Condition::REQUIRED : Condition::LIKELY);
      else if (is_deduced || (each.is_operator && !is_bracket) || is_crowded || !(may_be_list || taken.converts))
        classes_in(each, at, type.end, Condition::LIKELY);
    }
  }

  // `x += {1, 2}` and `x[{1, 2}]` make an object without naming its class.
  bool may_take_braces(const Declaration& each) const {
    if (!each.is_operator) return words[each.word].takes_braces || words[each.word].has_arguments || each.is_guide;
    const Token& last = text_.tokens[each.parameters - 1];
    bool assigns = text_.data[last.start + last.length - 1] == '=' && each.parameters != each.name + 2;
    return assigns || (scopes_[each.scope].is_class && !each.is_friend) ||
           (last.word > OTHER_OPERATOR && last.word != LOGICAL);
  }

  const Text& text_;
  const Vector<Declaration>& all_;
  Scopes& scopes_;
  Signals& signals_;
  Rule rule_;
  PairMap first_functions_, fewest_arguments_, qualified_operators_;
};
