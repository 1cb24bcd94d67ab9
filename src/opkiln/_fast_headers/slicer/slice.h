// Follows names from what must stay, until nothing new is reached.
#pragma once
#include "rules.h"

// How a declaration is written out.
enum class Form {
  GONE,
  WHOLE,
  TRAPPED,    // Its body calls an undefined function, so an object that needs it after all shows that.
  TAGGED,     // It has no body, and a symbol that shows the same.
  ELSEWHERE,  // The support object defines it.
};

// The compiler itself looks these up, for such things as range-for, typeid, <=> and coroutines.
constexpr const char* IMPLICIT_TYPES =
    "initializer_list type_info tuple_size tuple_element strong_ordering weak_ordering partial_ordering align_val_t "
    "nothrow_t destroying_delete_t source_location byte size_t nullptr_t terminate coroutine_traits coroutine_handle";
constexpr const char* IMPLICIT_MEMBERS = "type value less equal greater equivalent unordered __impl";
constexpr const char* IMPLICIT_CALLS = "begin end get";
constexpr const char* COROUTINE_NAMES =
    "promise_type get_return_object get_return_object_on_allocation_failure initial_suspend final_suspend return_void "
    "return_value yield_value unhandled_exception await_transform await_ready await_suspend await_resume from_address "
    "from_promise address resume nothrow";

class Slice {
 public:
  Vector<Level> levels;
  bool for_device = false, for_host = false;
  bool sets_apart = false;

  Slice(const Text& text, Outline& outline)
      : text_(text),
        all_(outline.declarations),
        signals_(outline),
        rules_(text, outline, signals_),
        mentions_(text, outline, signals_),
        scopes_(outline.scopes) {
    while (first_waiter_.size < signals_.levels.size) first_waiter_.add(0);
    waiters_.add({});
    note_device_declarations();
    for (Index index = 0; index < all_.size; ++index) {
      levels.add(DROPPED);
      for (Index at = rules_.rules[index].first; at < rules_.rules[index].last; ++at) {
        Index& first = first_waiter_[rules_.conditions[at].signal];
        first = waiters_.add({index, first});
      }
      const Declaration& each = all_[index];
      bool is_device_variable = each.kind == Declaration::VARIABLE && each.on_device && !each.is_constexpr;
      if ((each.is_kernel || is_device_variable) && each.is_generic() && each.begin < first_kernel_)
        first_kernel_ = each.begin;
    }
  }

  void reset() {
    signals_.reset();
    for (Level& level : levels) level = DROPPED;
  }

  // Keeps a declaration, and the classes that it stands in.
  void keep(Index index, Level level) {
    if (index) keep(all_[index].parent, level), raise(index, level);
  }

  void keep_named(const char* names) {
    words.for_each(names, [&](Word word) { signals_.find_outside_classes(word, USED), signals_.note_call(word); });
  }

  // `with_pinned` is false for the support object, which must not repeat what runs at load.
  void complete(bool with_pinned) {
    keep_implicit();
    for (Word word : text_.in_pragmas)
      if (is_name(word)) signals_.find_anywhere(word, USED);
    with_pinned_ = with_pinned;
    for (Index index = 1; index < all_.size; ++index)
      if (with_pinned && all_[index].is_pinned) keep(index, all_[index].is_device_constant() ? DECLARED : USED);
      else update(index);
    while (signals_.risen.size)
      for (Index at = first_waiter_[signals_.risen[--signals_.risen.size]]; at; at = waiters_[at].next)
        update(waiters_[at].declaration);
  }

  bool has_name(const char* name) const { return signals_.levels[Signals::of_word(words.find(name, strlen(name)))]; }

  // Tells whether something in this slice names a pinned declaration.
  bool names(Index index) const { return signals_.levels[rules_.rules[index].entry]; }

  Form form(Index index) const {
    const Declaration& each = all_[index];
    if (!levels[index]) return Form::GONE;
    bool is_for_device = each.is_kernel || (each.on_device && !each.on_host);
    if (for_host && is_for_device && each.parameters && each.body && !each.is_constexpr && !each.deduces_type &&
        !each.is_structor)
      return Form::TRAPPED;
    if (each.kind != Declaration::FUNCTION || !each.body || each.needs_body() || each.is_pinned) return Form::WHOLE;
    if (levels[index] == USED) return sets_apart && may_stand_apart(each) ? Form::ELSEWHERE : Form::WHOLE;
    // A definition would instantiate the types of its members and parameters.
    bool is_first = each.parent && !each.is_friend;
    return is_first && !each.is_generic() && !each.is_internal && !each.always_inlined ? Form::TAGGED : Form::TRAPPED;
  }

 private:
  struct Waiter {
    Index declaration, next;
  };

  // A definition need not repeat `__device__`. That of placement new is the host's own, which CUDA declares again.
  void note_device_declarations() {
    PairMap is_declared;
    for (const Declaration& each : all_)
      if (each.on_device && each.parameters && !each.body && each.scope) is_declared.set(each.scope, each.word, 1);
    for (Declaration& each : all_) each.may_be_on_device = each.parameters && is_declared.find(each.scope, each.word);
  }

  void keep_implicit() {
    words.for_each(IMPLICIT_TYPES,
                   [&](Word word) { signals_.find_in(scopes_.own_type(GLOBAL, STD), word, USED, false); });
    words.for_each(IMPLICIT_MEMBERS,
                   [&](Word word) { signals_.find_member(word, DECLARED), signals_.find_member_type(word, DECLARED); });
    words.for_each(IMPLICIT_CALLS, [&](Word word) {
      signals_.find_member(word, USED), signals_.find_by_arguments(word, USED), signals_.note_call(word, 0, 1);
    });
    if (words[words.find("coroutine_handle", 16)].is_type)
      words.for_each(COROUTINE_NAMES, [&](Word word) { signals_.find_anywhere(word, USED); });
  }

  // A large function that no other library can see gains nothing from being compiled with its callers.
  bool may_stand_apart(const Declaration& each) const {
    constexpr Index LARGE = 120;
    bool is_plain = !each.is_generic() && !each.is_specialization && !each.is_structor && !each.is_operator &&
                    !each.is_virtual && !each.is_friend && !each.is_internal && !each.always_inlined;
    bool is_shared = each.parent || !each.is_static;
    if (!each.is_hidden || !is_plain || !is_shared) return false;
    if (each.never_inlined || each.end - each.body > LARGE) return true;
    // Only one of the two objects may have such a variable.
    for (Index at = each.body; at < each.end; ++at)
      if (words[text_[at]].names_private_state) return true;
    return false;
  }

  void update(Index index) {
    const Declaration& each = all_[index];
    if (levels[index] == USED || (each.is_pinned && !with_pinned_)) return;
    const Rule& rule = rules_.rules[index];
    Level named = DROPPED, most = rule.most;
    bool has_names = false, has_calls = false, is_called = false;
    for (Index at = rule.first; at < rule.last; ++at) {
      Condition condition = rules_.conditions[at];
      Level level = signals_.levels[condition.signal];
      if (condition.role == Condition::NAMED) has_names = true, named = level > named ? level : named;
      else if (condition.role == Condition::CALLED) has_calls = true, is_called |= level == USED;
      else if (condition.role == Condition::LIKELY && level < USED) most = most < DECLARED ? most : DECLARED;
      else most = level < most ? level : most;
    }
    if (has_calls && !is_called && most == USED) most = DECLARED;
    // It seldom leads to a kernel that is declared after it. A trap in the host's launch stubs checks this guess.
    bool is_host_code = each.kind == Declaration::FUNCTION && !each.is_generic() && !each.needs_body();
    if (for_device && is_host_code && each.begin < first_kernel_ && most == USED) most = DECLARED;
    named = named > rule.least ? named : rule.least;
    raise(index, has_names && named < most ? named : most);
  }

  void raise(Index index, Level level) {
    if (levels[index] >= level) return;
    levels[index] = level;
    const Declaration& each = all_[index];
    signals_.raise(signals_.of_declaration(index), level);
    signals_.open(each.scope), signals_.open(each.outer_scope);
    signals_.raise(rules_.rules[index].entry, each.kind == Declaration::VARIABLE && each.parent ? DECLARED : level);
    if (each.inner_scope) signals_.raise(signals_.of_class(each.inner_scope), level);
    if (each.kind == Declaration::CLASS && each.body) {
      Index chosen = each.arguments ? text_.after_angles(each.arguments) : each.begin;
      if (each.arguments) mentions_.find(each, each.begin, chosen, DECLARED);
      mentions_.find(each, chosen, each.body, level);
      const Scope& opened = scopes_[each.inner_scope];
      if (level == USED && (!opened.has_key_function || opened.defines_virtuals || each.is_template))
        keep_virtuals(each.inner_scope, each.is_own);
      return mentions_.find(each, text_.after(each.body), each.end, level);
    }
    Form written = form(index);
    Index end = written == Form::WHOLE                        ? each.end
                : written == Form::TAGGED && each.initializer ? each.initializer
                                                              : each.body;
    mentions_.find(each, each.begin, end, level);
  }

  // Stands for every class where a base of the user's own class is not known.
  void keep_virtuals(Index scope, bool is_own) {
    if (is_own && scopes_[scope].has_unknown_base) signals_.raise(signals_.of_virtuals(GLOBAL), USED);
    Index signal = signals_.find_entry(scope, VIRTUAL, Signals::OBJECT);
    if (!signal || signals_.levels[signal]) return;
    signals_.raise(signal, USED);
    for (Index base : scopes_[scope].imports) keep_virtuals(base, is_own);
  }

  const Text& text_;
  Vector<Declaration>& all_;
  Signals signals_;
  Rules rules_;
  Mentions mentions_;
  const Scopes& scopes_;
  Vector<Index> first_waiter_;
  Vector<Waiter> waiters_;
  Index first_kernel_ = ~0u;
  bool with_pinned_ = true;
};
