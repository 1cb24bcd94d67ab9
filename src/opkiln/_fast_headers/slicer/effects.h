// Finds the declarations that must stay although nothing names them: those that are exported, or run at load.
#pragma once
#include "outline.h"

class Effects {
 public:
  Effects(const Text& text, Outline& outline) : text_(text), outline_(outline), all_(outline.declarations) {}

  void pin() {
    for (Declaration& each : all_) note_scalar(each);
    bool any_loads = false;
    for (Declaration& each : all_) {
      bool is_homeless =
          each.is_lost && each.kind != Declaration::UNKNOWN && !(each.is_instantiation && each.is_extern);
      each.is_pinned = each.is_own || is_homeless || has_effect(each);
      words[each.word].names_private_state |=
          each.is_hidden && each.kind == Declaration::VARIABLE && has_private_state(each);
      if (loads_when_instantiated(each)) any_loads = words[template_of(each)].loads = true;
    }
    for (const Directive& directive : text_.directives)
      if (directive.kind == Directive::UNKNOWN) pin_around(directive.next_token);
    for (int round = 1; any_loads && spread_loading(); ++round)
      if (round == 16) refuse("too many of its templates run code at load");
    // No trap would show that one which is instantiated, but never emitted, has lost its body.
    for (Declaration& each : all_)
      each.may_load = any_loads && each.parameters && !is_standard(each) && names_loading(each);
    for (Declaration& each : all_) each.is_pinned |= all_[each.parent].is_pinned && each.parent;
  }

  // Tells whether the text has a variable of its own here, so that a second copy would differ from the first.
  bool has_private_state(const Declaration& each) const {
    if (each.parent ? !each.is_internal : !each.is_static && !each.is_internal) return false;
    if (each.kind == Declaration::VARIABLE)
      return !each.is_const && !each.is_constexpr && (!each.parent || each.is_static);
    for (Index at = each.body; each.parameters && at && at < each.end; ++at)
      if (text_[at] == STATIC && text_[at + 1] != CONST && text_[at + 1] != CONSTEXPR) return true;
    return false;
  }

 private:
  bool has_effect(const Declaration& each) const {
    if (each.is_retained && !each.is_generic()) return true;
    if (each.is_instantiation) return !each.is_extern;
    bool is_shared = each.is_inline || each.is_constexpr || each.is_generic();
    switch (each.kind) {
      case Declaration::FUNCTION:
        if (each.is_kernel && !each.is_generic()) return true;
        if (each.parent || is_shared || each.is_static || each.is_internal) return false;
        return each.body || (each.is_defaulted && text_[each.end - 2] == OTHER_KEYWORD && each.qualifier);
      case Declaration::VARIABLE:
        if (each.is_generic() || (each.parent && !(each.is_static && each.is_inline))) return false;
        if (each.on_device) return true;
        if (each.is_constexpr || ((each.is_extern || each.is_specialization) && !each.initializer)) return false;
        return !is_inert(each) || each.is_extern || each.qualifier ||
               !(each.is_inline || each.is_static || each.is_internal || each.is_const);
      case Declaration::CLASS:
      case Declaration::ENUM:
        return each.has_declarators && !each.is_typedef && !each.is_constexpr && (!each.parent || each.is_inline);
      case Declaration::UNKNOWN:
        return each.begin && !each.is_typedef && (each.parent ? each.is_static && each.is_inline : !each.is_template);
      default: return false;
    }
  }

  // Tells whether making and destroying a variable surely runs no code.
  bool is_inert(const Declaration& variable) const {
    if (!variable.name) return true;  // padding
    bool is_reference = text_[variable.name - 1] == '&' || text_[variable.name - 1] == AND;
    if (is_reference || variable.has_declarators) return false;
    if (!variable.is_builtin && !variable.is_pointer &&
        (!is_scalar(variable.type) || outline_.scopes.is_parameter(variable, variable.type)))
      return false;
    for (Index at = variable.initializer; at && at < variable.end; ++at) {
      Word word = text_[at], next = text_[at + 1];
      if (word == CAST && next == '<' && text_.after_angles(at + 1)) at = text_.after_angles(at + 1), word = END;
      bool is_callable = is_name(word) || word == '>' || word == ']' || word == ')';
      bool is_suffix = text_.tokens[at].is_suffix && words[word].text[0] == '_';
      if (word == NEW || is_suffix || (at > variable.initializer && is_callable && (next == '(' || next == '{')))
        return false;
      if (is_name(word) && words[word].names_object) return false;  // Its operators would run.
    }
    return true;
  }

  static bool is_scalar(Word type) { return type && words[type].names_scalar && !words[type].names_class; }

  // A structure as C has them counts as a scalar.
  void note_class(const Declaration& each) const {
    bool is_plain = !each.bases;
    for (const Declaration* member = &each + 1; member < all_.begin() + each.following; ++member)
      is_plain &= member->kind == Declaration::VARIABLE && !member->initializer && is_inert(*member);
    (is_plain ? words[each.word].names_scalar : words[each.word].names_class) = true;
    for (Index at = text_.after(each.body); at < each.end && each.is_typedef; ++at)
      (is_plain ? words[text_[at]].names_scalar : words[text_[at]].names_class) = true;
  }

  void note_scalar(const Declaration& each) const {
    bool is_plain = each.is_builtin || each.is_pointer || is_scalar(each.type);
    if (each.kind == Declaration::VARIABLE && !each.parent) words[each.word].names_object |= !is_plain;
    if (each.kind == Declaration::ENUM) words[each.word].names_scalar = true;
    if (each.kind == Declaration::CLASS && each.body) note_class(each);
    if (each.kind != Declaration::ALIAS || each.parent || (each.type == each.word && !each.is_pointer)) return;
    (is_plain ? words[each.word].names_scalar : words[each.word].names_class) = true;
  }

  // A template's static variable is made at load if any function names it, even one that is never called.
  bool loads_when_instantiated(const Declaration& each) const {
    if (!each.is_generic() || is_standard(each)) return false;
    if (each.is_retained) return true;
    bool is_definition = !each.parent || (each.is_static && each.is_inline);
    if (each.kind == Declaration::UNKNOWN) return each.is_static && is_definition;
    if (each.kind != Declaration::VARIABLE || !is_definition || each.is_constexpr || each.is_extern) return false;
    return !is_inert(each) && !(each.is_const && !text_.has('(', each.name, each.end) && !words[each.type].names_class);
  }

  bool is_standard(const Declaration& each) const { return outline_.scopes.is_standard(each.scope); }

  const Declaration& outermost(const Declaration& each) const {
    return each.parent ? outermost(all_[each.parent]) : each;
  }

  Word template_of(const Declaration& each) const {
    const Declaration& top = outermost(each);
    return outline_.scopes[top.scope].is_class ? top.qualifier : top.word;
  }

  bool names_loading(const Declaration& each) const {
    for (Index at = each.begin; at < each.end; ++at)
      if (words[text_[at]].loads) return true;
    return false;
  }

  // Pins what names such a template, or marks it as one too. Returns whether it has marked any.
  bool spread_loading() {
    bool has_marked = false;
    for (Index index = 1; index < all_.size; index = all_[index].following) {
      Declaration& each = all_[index];
      Word name = template_of(each);
      bool is_lazy = each.is_template || each.kind == Declaration::ALIAS || each.kind == Declaration::IMPORT;
      if (each.is_pinned || (is_lazy && words[name].loads) || is_standard(each)) continue;
      if (!names_loading(each)) continue;
      each.is_pinned = !is_lazy || !is_name(name);
      // Its member templates can pass the instantiation on.
      if (is_name(name) && (is_lazy || text_.has(TEMPLATE, each.head, each.end))) has_marked = words[name].loads = true;
    }
    return has_marked;
  }

  // An unknown pragma may be about the declaration that it stands in or before.
  void pin_around(Index token) {
    Index low = 0, high = all_.size;
    while (high - low > 1) (all_[(low + high) / 2].begin <= token ? low : high) = (low + high) / 2;
    while (low && all_[low].end <= token) low = all_[low].parent;
    if (low) all_[low].is_pinned = true;
  }

  const Text& text_;
  const Outline& outline_;
  Vector<Declaration>& all_;
};
