// Reads the shape of one declaration: where it ends, what it declares, and where its body is.
#pragma once
#include "text.h"

enum Level : uint8_t {
  DROPPED,
  DECLARED,  // Something that stays may find it by name, but none of its code will be in the object.
  USED,
};

struct Declaration {
  enum Kind : uint8_t {
    UNKNOWN,
    FUNCTION,
    VARIABLE,
    ALIAS,
    CLASS,
    ENUM,
    ASSERTION,
    IMPORT,  // `using a::b;`
  } kind;
  Index begin, end;
  Index head;                                                   // The first token after `template <...>`.
  Index path;                                                   // The first token of its qualified name.
  Index name, arguments, parameters, bases, initializer, body;  // Tokens, or 0. `initializer` is also a constructor's.
  Word word, qualifier, type;

  Index parent;                           // The class that it stands in, or 0.
  Index following;                        // The next declaration that is not inside this one.
  Index outer_scope, scope, inner_scope;  // The one that it stands in, that it belongs to, and that it opens.

  bool is_template, is_specialization, is_instantiation, is_typedef, is_friend, is_extern, is_static, is_inline;
  bool is_constexpr, is_virtual, is_explicit, is_const, is_pointer, is_builtin, is_operator, is_structor;
  bool is_guide, is_literal, is_defaulted, has_declarators, deduces_type;
  bool on_device, on_host, is_kernel, is_retained, never_inlined, always_inlined;  // By its attributes.

  bool is_own, in_template, is_internal, is_hidden, has_c_linkage;  // By where it stands.
  bool is_lost;                                                     // The scope that it belongs to is unknown.
  bool may_be_on_device;                                            // Another declaration of its name says so.
  bool may_load;                                                    // Instantiating it may add code that runs at load.
  bool is_pinned;                                                   // It stays whole, whatever is used.

  bool is_qualified() const { return name && path < name; }
  Index scope_at(Index token) const { return token < name ? outer_scope : scope; }

  // Calls `each` with the token of each name that an unscoped enumeration adds to the scope around it.
  template <class Each>
  void for_leaked_enumerators(const Text& text, Each each) const {
    if (kind != ENUM || !body || text.has(::CLASS, head, body)) return;
    for (Index at = body + 1, end = text.tokens[body].mate; at < end; at = text.item_end(at, end) + 1)
      if (is_name(text[at])) each(at);
  }

  bool is_device_constant() const { return kind == VARIABLE && on_device && is_constexpr && !is_own; }
  bool is_generic() const { return is_template || in_template; }
  // Whether a program can depend on its body without calling it on the host.
  bool needs_body() const {
    return is_constexpr || deduces_type || on_device || may_be_on_device || is_kernel || may_load;
  }
};

class DeclarationReader {
 public:
  DeclarationReader(const Text& text, Index begin, Index limit, Word owner)
      : text_(text), at_(begin), limit_(limit), owner_(owner) {
    found_.begin = begin;
  }

  Declaration read() {
    if (!read_templates() || !read_head() || at_ > limit_) {
      found_.kind = Declaration::UNKNOWN;
      found_.body = found_.name = found_.word = found_.parameters = 0;
      skip_unknown();
    }
    found_.end = at_ < limit_ ? at_ : limit_;
    return found_;
  }

 private:
  Word word(int ahead = 0) const { return at_ < limit_ ? text_[at_ + ahead] : END; }
  void step() { at_ = text_.after(at_); }

  bool skip_angles() {
    Index after = text_.after_angles(at_);
    return after && (at_ = after);
  }

  bool read_templates() {
    while (word() == SPECIFIER) step();
    if (word() == EXTERN && word(1) == TEMPLATE) found_.is_extern = true, step();
    while (word() == TEMPLATE) {
      step();
      if (word() != '<') {
        found_.is_instantiation = true;
        break;
      }
      (word(1) == '>' ? found_.is_specialization : found_.is_template) = true;
      if (!skip_angles() || (word() == REQUIRES && !skip_constraint())) return false;
    }
    found_.head = at_;
    return true;
  }

  bool skip_constraint() {
    do {
      step();
      if (word() == REQUIRES) {
        step();
        if (word() == '(') step();
        step();
      } else if (is_name(word()) || word() == SCOPE) {
        bool is_builtin = starts_with(text_.data + text_.tokens[at_].start, "__is_") && word(1) == '(';
        for (bool more = true; more; more = word() == SCOPE) {
          while (word() == SCOPE || word() == TEMPLATE) step();
          step();
          if (word() == '<' && !skip_angles()) return false;
        }
        if (is_builtin) step();
      } else {
        step();
      }
    } while (word() == AND || word() == LOGICAL);
    return true;
  }

  bool skip_attribute() {
    bool is_standard = word() == '[' && word(1) == '[';
    if (!is_standard && !(word() == ATTRIBUTE && word(1) == '(')) return false;
    Index from = at_ += !is_standard;
    for (step(); from < at_; ++from) {
      Word name = text_[from];
      if (!is_name(name)) continue;
      found_.on_device |= words.is_among(name, "device constant shared managed");
      found_.on_host |= words.is_among(name, "host");
      found_.is_kernel |= words.is_among(name, "global");
      found_.is_retained |= words.is_among(
          name, "used retain constructor destructor init_priority section alias weakref ifunc target_clones");
      found_.never_inlined |= words.is_among(name, "noinline");
      found_.always_inlined |= words.is_among(name, "always_inline gnu_inline");
    }
    return true;
  }

  void take_name() {
    Index before = at_ - 1 - (text_[at_ - 1] == '~');
    bool is_qualified = before >= found_.head && text_[before] == SCOPE && found_.name;
    found_.qualifier = is_qualified ? found_.word : END;
    names_ += !is_qualified;
    if (!is_qualified) found_.type = found_.word;
    if (!is_qualified) found_.path = at_ - (before >= found_.head && text_[before] == SCOPE);
    found_.name = at_;
    found_.word = word();
    found_.arguments = 0;
    step();
  }

  // Reads specifiers and names, up to the token that tells what kind of declaration this is.
  bool read_head() {
    for (;;) {
      if (skip_attribute()) continue;
      switch (word()) {
        case USING: return read_using();
        case STATIC_ASSERT: return finish(Declaration::ASSERTION);
        case OPERATOR: return read_operator();
        case '(':
          if (!read_parenthesized_name()) return read_function();
          if (found_.is_pointer && !is_function_name_) return read_variable();
          continue;
        case '<':
          found_.arguments = at_;
          if (found_.name != at_ - 1 || !skip_angles()) return false;
          continue;
        case ':':
        case '{': return key_ && names_ <= 1 ? read_class() : read_variable();
        case ';':
          if (found_.is_friend) return finish(Declaration::CLASS);
          if (key_ && names_ == 1 && !found_.is_typedef)
            return finish(key_ == ENUM ? Declaration::ENUM : Declaration::CLASS);
          return read_variable();
        case '=':
        case '[':
        case ',':
        case ASM: return read_variable();
        case TYPE_OF:
          found_.deduces_type |= word(2) == AUTO;
          ++names_, found_.name = 0;
          step();
          break;
        case WITH_PARENTHESES: step(); break;
        case EXPLICIT:
          found_.is_explicit = word(1) != '(';
          at_ += !found_.is_explicit;
          break;
        case ::CLASS:
        case UNION:
        case ::ENUM: key_ = key_ ? key_ : word(); break;
        case TYPEDEF: found_.is_typedef = true; break;
        case FRIEND: found_.is_friend = true; break;
        case EXTERN: found_.is_extern = true; break;
        case STATIC: found_.is_static = true; break;
        case INLINE: found_.is_inline = true; break;
        case VIRTUAL: found_.is_virtual = true; break;
        case CONST: found_.is_const = true; break;
        case CONCEPT: ++names_, words[word(1)].is_concept = true; [[fallthrough]];
        case CONSTEXPR: found_.is_constexpr = true; break;
        case AUTO: found_.deduces_type = true, ++names_, found_.name = 0; break;
        case VOID: is_void_ = true; [[fallthrough]];
        case BUILTIN_TYPE: names_ += !found_.is_builtin, found_.is_builtin = true; break;
        case '*':
        case '&':
        case AND: found_.is_pointer = true, found_.is_const = is_void_ = false, found_.name = 0; break;
        case LITERAL:  // extern "C"
          if (text_[at_ - 1] != EXTERN) return false;
          found_.has_c_linkage = text_.tokens[at_].length == 3;
          break;
        case SCOPE:
        case '~':
        case TYPENAME:
        case TEMPLATE:
        case SPECIFIER: break;
        default:
          if (!is_name(word())) return false;
          if (word() == FINAL && key_ && (word(1) == ':' || word(1) == '{')) break;
          take_name();
          continue;
      }
      step();
    }
  }

  // Reads the name in `T (max)(...)`, `T (*name)(...)` or `T (&name)[...]`.
  bool read_parenthesized_name() {
    Index after = text_.after(at_), name = after - 2;
    bool is_followed = text_[after] == '(' || (text_[after] == '[' && text_[after + 1] != '[');
    if (names_ != 1 || !is_followed || !is_name(text_[name])) return false;
    for (Index inner = name - 1; inner > at_ && text_[inner] != SCOPE; --inner)
      if (text_[inner] != '*' && text_[inner] != '&' && text_[inner] != CONST) return false;
    if (text_[name - 1] == SCOPE) return false;
    is_function_name_ = name == at_ + 1;
    found_.is_pointer |= !is_function_name_;
    found_.is_const &= is_function_name_;
    at_ = name;
    take_name();
    at_ = after;
    return true;
  }

  bool read_using() {
    step();
    if (is_name(word()) && word(1) != SCOPE && word(1) != '<') {
      take_name();
      found_.is_builtin = word(1) == BUILTIN_TYPE || word(1) == VOID;
      return finish(Declaration::ALIAS);
    }
    while (word() && word() != ';' && word() != OPERATOR && word() != ELLIPSIS) {
      if (word() == ',' || word() == ::ENUM) return false;
      if (is_name(word())) take_name();
      else if (word() != '<') step();
      else if (!skip_angles()) return false;
    }
    found_.is_operator = word() != ';';
    return finish(Declaration::IMPORT);
  }

  bool read_operator() {
    take_name();
    found_.is_operator = true;
    if (word() == LITERAL && is_name(word(1))) {  // A literal's suffix is a name like any other.
      found_.is_operator = false;
      found_.word = word(1);
      found_.is_literal = true;
    }
    if (word() == '(') step();
    while (word() != '(' || text_[at_ - 1] == TYPE_OF) {
      if (!word() || word() == ';' || word() == '{') return false;
      found_.deduces_type |= word() == AUTO;
      if (word() != '<' || !is_name(text_[at_ - 1]) || !skip_angles()) step();
    }
    return read_function();
  }

  bool read_function() {
    if (!found_.name) return false;
    bool has_type = names_ > 1 || text_[found_.name] == OPERATOR;
    found_.is_structor = !has_type && found_.word == (found_.qualifier ? found_.qualifier : owner_);
    found_.is_guide = !has_type && !found_.is_structor;
    if (found_.is_guide && text_[text_.after(at_)] != ARROW) return false;
    if (found_.is_typedef) return read_variable();
    if (word(1) == '*' || word(1) == '&') return false;
    found_.parameters = at_;
    step();
    if (word() == ';' && may_be_variable()) {
      found_.initializer = at_ = found_.parameters;
      found_.parameters = 0;
      return read_variable();
    }
    found_.is_template |= has_auto_parameter();
    return read_function_tail();
  }

  bool read_function_tail() {
    for (bool in_type = false;;) {
      if (skip_attribute()) continue;
      switch (word()) {
        case ';': return finish(Declaration::FUNCTION);
        case '=': found_.is_defaulted = true; return finish(Declaration::FUNCTION);
        case ':':
          if (!skip_initializers()) return false;
          [[fallthrough]];
        case '{':
          found_.kind = Declaration::FUNCTION;
          found_.body = at_;
          step();
          return true;
        case REQUIRES:
          if (!skip_constraint()) return false;
          continue;
        case '<':
          if (!skip_angles()) return false;
          continue;
        case ARROW: in_type = true, found_.deduces_type = false; break;
        case AUTO: found_.deduces_type = true; break;
        case TYPE_OF: found_.deduces_type |= word(2) == AUTO; break;
        case OVERRIDE:
        case FINAL: found_.is_virtual = true; break;
        case WITH_PARENTHESES:
        case ASM: at_ += word(1) == '('; break;
        case CONST:
        case SPECIFIER:
        case '&':
        case AND: break;
        case END:
        case TRY:
        case ',': return false;
        default:
          if (!in_type) return false;
      }
      step();
    }
  }

  bool skip_initializers() {
    found_.initializer = at_;
    do {
      for (step(); (word() != '(' && word() != '{') || text_[at_ - 1] == TYPE_OF;) {
        if (!word() || word() == ';') return false;
        if (word() != '<') step();
        else if (!skip_angles()) return false;
      }
      step();
      if (word() == ELLIPSIS) step();
    } while (word() == ',');
    return word() == '{';
  }

  bool has_auto_parameter() const {
    for (Index at = found_.parameters + 1; at < at_; at = text_.after(at))
      if (text_[at] == AUTO) return true;
    return false;
  }

  // `T x(y);` defines a variable unless y is a type. Only the first item in the parentheses need be read.
  bool may_be_variable() const {
    bool is_certain = owner_ || is_void_ || found_.is_operator || found_.is_instantiation || names_ < 2;
    if (is_certain || (found_.is_template && !found_.qualifier && text_[found_.parameters + 1] != LITERAL))
      return false;
    Index at = found_.parameters + 1;
    Word type = END;
    for (; text_[at] == SCOPE || (is_name(text_[at]) && (!type || text_[at - 1] == SCOPE)); ++at) {
      if (text_[at] != SCOPE) type = text_[at];
      if (text_[at + 1] == '<' && !(at = text_.after_angles(at + 1))--) return true;
    }
    Word next = text_[at];
    if (!type) {
      bool starts_type = next == BUILTIN_TYPE || next == VOID || next == TYPENAME || next == AUTO;
      if (starts_type) return (text_[at + 1] == '(' && text_[at + 2] != '*') || text_[at + 1] == '{';
      return !(next == ')' || next == CONST || next == SPECIFIER || next == ::CLASS || next == UNION ||
               next == ::ENUM || next == ELLIPSIS || next == ATTRIBUTE || (next == '[' && text_[at + 1] == '['));
    }
    if (is_name(next) || next == CONST || next == ELLIPSIS) return false;
    bool may_declare = next == '*' || next == '&' || next == AND || next == ',' || next == ')';
    bool is_type = words[type].is_type || words[type].is_parameter;
    return !may_declare || !is_type || (words[type].is_value && (next == ',' || next == ')'));
  }

  bool read_variable() {
    bool is_padding = owner_ && word() == ':' && found_.is_builtin;
    if ((!found_.name || names_ < 2) && !is_padding) return false;
    for (; word() && word() != ';'; step()) {
      while (!found_.initializer && skip_attribute()) {
      }
      if (word() == ';') break;
      if (!found_.initializer && (word() == '=' || word() == '{')) found_.initializer = at_;
      while (word() == '<' && text_.opens_angles(at_) && skip_angles()) --at_;
      found_.has_declarators |= word() == ',' && !found_.is_template;
      if (word() == '{' && is_function_like()) return false;
    }
    return finish(found_.is_typedef ? Declaration::ALIAS : Declaration::VARIABLE);
  }

  bool is_function_like() const {
    return found_.initializer == at_ && text_[at_ - 1] == ')' && word(text_.after(at_) - at_) != ';';
  }

  bool read_class() {
    if (word() == ':') found_.bases = at_;
    while (word() && word() != '{' && word() != ';')
      if (word() != '<') step();
      else if (!skip_angles()) return false;
    if (word() == '{') {
      found_.body = at_;
      step();
      while (skip_attribute()) {
      }
      found_.has_declarators = word() != ';';
      found_.is_constexpr |= word() == CONSTEXPR || (word() == INLINE && word(1) == CONSTEXPR);
    }
    return finish(key_ == ::ENUM ? Declaration::ENUM : Declaration::CLASS);
  }

  bool finish(Declaration::Kind kind) {
    while (word() && word() != ';') step();
    found_.kind = kind;
    return word() && ++at_;
  }

  // Ends at a semicolon, or after braces that must have been a function's body.
  void skip_unknown() {
    bool assigns = false, has_parentheses = false;
    for (at_ = found_.begin; word();) {
      Word passed = word();
      step();
      assigns |= passed == '=' && at_ > found_.head && text_[at_ - 2] != OPERATOR;
      has_parentheses |= passed == '(';
      if (passed == ';') return;
      bool starts_another = word() == NAMESPACE || word() == USING || word() == TEMPLATE || word() == ACCESS;
      bool may_start_another = word() > OTHER_OPERATOR && word() != OTHER_KEYWORD && word() != LOGICAL;
      if (passed == '{' && (starts_another || (may_start_another && has_parentheses && !assigns && !key_))) return;
    }
  }

  const Text& text_;
  Index at_, limit_;
  Word owner_;
  Word key_ = END;  // class, union or enum
  int names_ = 0;   // How many types and declarators have been read. A qualified name counts once.
  bool is_void_ = false, is_function_name_ = false;
  Declaration found_ = {};
};
