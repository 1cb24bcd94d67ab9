// Drops from preprocessed C++ the library declarations that the user's code does not reach.
//
// usage: slicer TEXT FOLDER [OPTION...]
//   --library PATH  Files whose path starts so are a library's. All others are the user's own, and stay whole.
//   --keep NAMES    These names stay, for code that a later step adds. Spaces divide them.
//   --device        The text is for a GPU, so host functions before the first template kernel lose their bodies.
//   --host          The text is the host's side of a GPU source, so functions of the GPU alone lose theirs.
//   --support       Large functions of hidden namespaces go to opkiln_support.ii, if there are any.
//   --tail LINE     The source from this line on goes to tail.ii, and the macros before it to macros.h.
//   --seed FILE     Also keep what an earlier run kept, which wrote FILE as `levels`.
//
// It writes into FOLDER head.ii, which has most of the libraries' text, and rest.ii. `doubtful` lists the names in the
// user's code that also belong to something dropped, and `registered` those of the GPU's variables and kernels.
// `done` is written last.
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include <initializer_list>

#include "effects.h"
#include "writer.h"

namespace {

constexpr long LARGEST_TEXT = 512 << 20;

// A text with errors in it may lead the slicer astray, and the compiler is the one to name them.
void limit_time() {
  itimerval limit = {{}, {60}};
  signal(SIGVTALRM, [](int) { refuse("slicing it takes more than a minute"); });
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);
}

struct Options {
  Vector<const char*> libraries, kept;
  bool for_device, for_host, with_support;
  Index tail_line;
  const char* seed;
};

Options read_options(char** argv) {
  Options options = {};
  for (; *argv; ++argv) {
    if (!strcmp(*argv, "--device")) options.for_device = true;
    else if (!strcmp(*argv, "--host")) options.for_host = true;
    else if (!strcmp(*argv, "--support")) options.with_support = true;
    else if (!argv[1]) refuse("an option lacks its value");
    else if (!strcmp(*argv, "--library")) options.libraries.add(*++argv);
    else if (!strcmp(*argv, "--keep")) options.kept.add(*++argv);
    else if (!strcmp(*argv, "--tail")) options.tail_line = atoi(*++argv);
    else if (!strcmp(*argv, "--seed")) options.seed = *++argv;
    else refuse("an option is unknown");
  }
  return options;
}

Vector<char> read_file(const char* path) {
  Vector<char> content;
  FILE* file = path ? fopen(path, "r") : nullptr;
  long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : 0;
  if (size > LARGEST_TEXT) refuse("its preprocessed text is larger than 512 MB");
  content.items = static_cast<char*>(allocated(calloc(size + 4, 1)));
  if (file) rewind(file), content.size = fread(content.items, 1, size, file), fclose(file);
  if (content.size != size) refuse("its text cannot be read");
  return content;
}

// Returns the first declaration of the user's that follows most of the libraries' text.
Index find_head_end(const Text& text, const Outline& outline) {
  Index total = 0, passed = 0, at = 1;
  for (const Token& token : text.tokens) total += !token.is_own;
  for (Index start : outline.top_level) {
    for (; at < start; ++at) passed += !text.tokens[at].is_own;
    if (text.tokens[start].is_own && passed >= total - total / 8) return start;
  }
  return text.count;
}

void write_names(const char* path, const Vector<bool>& is_listed) {
  FILE* file = fopen(path, "w");
  for (Word word = FIRST_NAME; file && word < is_listed.size; ++word)
    if (is_listed[word]) fprintf(file, "%.*s\n", words[word].length, words[word].text);
  if (!file || fclose(file)) refuse("its output cannot be written");
}

void write_reports(const Text& text, const Outline& outline, const Slice& slice, Index head_count) {
  Vector<bool> is_dropped, is_doubtful, is_registered;
  while (is_dropped.size < words.count()) is_dropped.add(false), is_doubtful.add(false), is_registered.add(false);
  for (Index index = 1; index < outline.declarations.size; ++index) {
    const Declaration& each = outline.declarations[index];
    is_dropped[each.word] |= !slice.levels[index];
    is_registered[each.word] |=
        slice.levels[index] && ((each.kind == Declaration::VARIABLE && each.on_device) || each.is_kernel);
  }
  for (const Token& token : text.tokens) is_doubtful[token.word] |= token.is_own && is_dropped[token.word];
  write_names("doubtful", is_doubtful);
  write_names("registered", is_registered);
  FILE* file = fopen("levels", "w");
  if (!file || fwrite(slice.levels.items, 1, head_count, file) != head_count || fclose(file))
    refuse("its output cannot be written");
}

// Columns are not kept.
void require_no_columns(const Text& text, const Slice& slice) {
  Word column = words.find("column", 6);
  for (Index at = 1; at < text.count; ++at) {
    bool is_called = column && text[at] == column && text[at - 1] == '.' && text[at + 1] == '(' && text[at + 2] == ')';
    if (text.tokens[at].is_own && is_called) refuse("it asks for a column of its own source");
  }
  if (slice.has_name("__builtin_COLUMN")) refuse("it asks for a column of its own source");
}

// Such are the variants in clang's omp.h, which their pragmas have pinned.
bool may_be_repeated(const Declaration& each) {
  return each.parameters && each.is_static && each.is_inline && !each.parent && !each.is_own && !each.is_retained;
}

// Writes opkiln_support.ii, unless it would need something that only the source's own object may have.
bool write_support(const Text& text, const Outline& outline, const Effects& effects, Slice& slice,
                   const Vector<Index>& apart) {
  Vector<Level> in_source;
  for (Level level : slice.levels) in_source.add(level);
  slice.reset();
  slice.sets_apart = false;
  for (Index index : apart) slice.keep(index, USED);
  for (Index index = 1; index < outline.declarations.size; ++index)
    if (outline.declarations[index].is_pinned && may_be_repeated(outline.declarations[index])) slice.keep(index, USED);
  slice.complete(false);
  for (Index index = 1; index < outline.declarations.size; ++index) {
    const Declaration& each = outline.declarations[index];
    bool may_be_meant = each.is_pinned && (!each.is_own || index < apart.last()) && slice.names(index);
    bool is_in_both = slice.levels[index] == USED && in_source[index] == USED;
    if ((may_be_meant && !may_be_repeated(each)) || (is_in_both && effects.has_private_state(each))) return false;
  }
  // Only nvcc accepts how CUDA's headers declare deduction guides, and the standard library's functions again.
  for (Index index = 1; index < outline.declarations.size; ++index) {
    const Declaration& each = outline.declarations[index];
    if (each.on_device && (each.is_guide || (!each.body && outline.scopes.is_standard(each.scope))))
      slice.levels[index] = DROPPED;
  }
  Index last = outline.declarations.size - 1, end = text.count;
  while (!slice.levels[last]) --last;
  for (Index start : outline.top_level)
    if (start > outline.declarations[last].begin && start < end) end = start;
  Output support("opkiln_support.ii", true);
  Writer(text, outline, slice, {&support, text.count + 1, end}, apart).write();
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) refuse("usage: slicer TEXT FOLDER [OPTION...]");
  limit_time();
  Options options = read_options(argv + 3);
  Vector<char> content = read_file(argv[1]), seed = read_file(options.seed);
  if (chdir(argv[2])) refuse("its folder is missing");
  Text text(content.items, content.size, options.libraries);
  Outline outline(text);
  Effects effects(text, outline);
  effects.pin();
  Index head_end = find_head_end(text, outline), head_count = 1;
  while (head_count < outline.declarations.size && outline.declarations[head_count].begin < head_end) ++head_count;

  Slice slice(text, outline);
  slice.for_device = options.for_device, slice.for_host = options.for_host;
  for (bool sets_apart = options.with_support;; sets_apart = false) {
    slice.reset();
    slice.sets_apart = sets_apart;
    for (const char* names : options.kept) slice.keep_named(names);
    for (Index index = 1; index < head_count && seed.size == head_count; ++index)
      if (seed[index] == DECLARED || seed[index] == USED) slice.keep(index, Level(seed[index]));
    slice.complete(true);
    require_no_columns(text, slice);

    Output head("head.ii"), rest("rest.ii"), tail("tail.ii"), macros("macros.h");
    Writer(text, outline, slice,
           {&head, head_end, text.count, &rest, options.tail_line ? &tail : nullptr, &macros, options.tail_line})
        .write();
    write_reports(text, outline, slice, head_count);
    Vector<Index> apart;
    for (Index index = 1; index < outline.declarations.size; ++index)
      if (slice.form(index) == Form::ELSEWHERE) apart.add(index);
    if (!apart.size || write_support(text, outline, effects, slice, apart)) break;
  }
  write_names("done", {});
}
