// Each distinct token has a number, its word. That of a single character of punctuation is the character.
#pragma once
#include "containers.h"

using Word = Index;

enum : Word {
  END = 0,
  LITERAL = 128,
  SCOPE,
  ARROW,
  ELLIPSIS,
  AND,
  OTHER_OPERATOR,
  // These have their spellings in KEYWORDS, in this order.
  NAMESPACE,
  USING,
  TYPEDEF,
  TEMPLATE,
  TYPENAME,
  CLASS,
  UNION,
  ENUM,
  FRIEND,
  OPERATOR,
  CONCEPT,
  REQUIRES,
  STATIC_ASSERT,
  ACCESS,
  EXTERN,
  STATIC,
  INLINE,
  CONSTEXPR,
  VIRTUAL,
  EXPLICIT,
  CONST,
  AUTO,
  VOID,
  BUILTIN_TYPE,
  TYPE_OF,
  ATTRIBUTE,
  WITH_PARENTHESES,
  ASM,
  TRY,
  CAST,
  LOGICAL,
  NEW,
  SPECIFIER,
  OTHER_KEYWORD,
  // These are identifiers, though the parser knows them.
  FIRST_NAME,
  OVERRIDE = FIRST_NAME,
  FINAL,
  STD,
  GNU_CXX,
};

// The spellings between two commas mean the same to the slicer.
constexpr const char* KEYWORDS =
    "namespace,using,typedef,template,typename,class struct,union,enum,friend,operator,concept,requires,"
    "static_assert _Static_assert,public protected private,extern,static,inline __inline __inline__,"
    "constexpr consteval,virtual,explicit,const __const,auto,void,"
    "bool char char8_t char16_t char32_t wchar_t short int long signed __signed__ unsigned float double __int128 "
    "_Complex __complex__,decltype __decltype typeof __typeof __typeof__,__attribute__ __attribute __declspec,"
    "alignas noexcept throw sizeof alignof __alignof__,asm __asm __asm__,try,"
    "static_cast const_cast dynamic_cast reinterpret_cast,and or,new,"
    "volatile __volatile__ mutable register thread_local __thread constinit __extension__ __restrict __restrict__,"
    "break case catch co_await co_return co_yield continue default delete do else false for goto if not nullptr "
    "return switch this true typeid while bitand bitor compl xor not_eq and_eq or_eq xor_eq __null,"
    "override,final,std,__gnu_cxx,";

// What is known of a name anywhere in the text, whatever its scope.
struct Name {
  const char* text;
  Index length;
  Word word;
  bool is_type, is_member_type, is_value, is_template, is_parameter, is_virtual, is_concept;
  bool has_arguments;  // Somewhere a `<` follows it.
  bool takes_braces;   // Somewhere it is called with a list in braces.
  bool is_unclear;     // Something that was not understood may declare it.
  bool names_private_state;
  bool names_scalar, names_class, names_object;  // As a type, or as a variable of a class.
  bool loads;  // Instantiating a template of this name may add code that runs at load.
};

class Words {
 public:
  Words() {
    while (names_.size < NAMESPACE) names_.add({});
    Word word = NAMESPACE;
    Vector<Name> synonyms;
    for (const char* at = KEYWORDS; *at; ++at) {
      Index length = strcspn(at, " ,");
      if (names_.size == word) of(at, length);
      else synonyms.add({at, length, word});
      at += length;
      word += *at == ',';
    }
    for (Name& synonym : synonyms) names_[of(synonym.text, synonym.length)].word = synonym.word;
  }

  Word of(const char* text, Index length) {
    Index hash = 0;
    if (Word found = find(text, length, hash)) return found;
    by_hash_.set(hash, length, names_.size);
    return names_.add({text, length, names_.size});
  }

  // Returns END if the text has no such token.
  Word find(const char* text, Index length) const {
    Index hash = 0;
    return length ? find(text, length, hash) : END;
  }

  // Calls `each` with the words of those names that the text has. Spaces divide them.
  template <class Each>
  void for_each(const char* listed, Each each) const {
    for (Index length; (length = strcspn(listed, " ")); listed += length + (listed[length] == ' '))
      if (Word word = find(listed, length); word >= FIRST_NAME) each(word);
  }

  Name& operator[](Word word) const { return names_[word]; }
  Index count() const { return names_.size; }

  // Tells whether `word` is among some names, which spaces divide. Like an attribute, it may be spelled __so__.
  bool is_among(Word word, const char* listed) const {
    Name name = names_[word];
    if (name.length > 4 && starts_with(name.text, "__") && starts_with(name.text + name.length - 2, "__"))
      name.text += 2, name.length -= 4;
    for (Index length; (length = strcspn(listed, " ")); listed += length + (listed[length] == ' '))
      if (length == name.length && !memcmp(listed, name.text, length)) return true;
    return false;
  }

 private:
  Word find(const char* text, Index length, Index& hash) const {
    for (Index at = 0; at < length; ++at) hash = (hash ^ text[at]) * 16777619;
    for (; Word found = by_hash_.find(hash, length); ++hash)
      if (!memcmp(names_[found].text, text, length)) return names_[found].word;
    return END;
  }

  Vector<Name> names_;
  PairMap by_hash_;
};

inline Words words;

__attribute__((always_inline)) inline bool is_name(Word word) { return word >= FIRST_NAME; }
