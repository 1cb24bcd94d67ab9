// Writes a slice, with line markers that keep each token's file, line and chain of includes.
#pragma once
#include "slice.h"

#define TRAP "opkiln_sliced_away"

// Where the reader of the original text is.
class Cursor {
 public:
  struct File {
    Index includer, included_at;
    const char* name;  // With its quotes.
    int length;
    bool is_system;
  };
  Vector<File> files;
  Index file = 0, line = 1, offset = 0;

  explicit Cursor(const Text& text) : text_(text) { files.add({}); }

  void move_to(Index target) {
    for (const char* at = text_.data + offset;
         (at = static_cast<const char*>(memchr(at, '\n', text_.data + target - at))); ++at)
      ++line;
    offset = target;
  }

  void follow(const Directive& marker) {
    char* at;
    Index number = strtoul(text_.data + marker.start + 1, &at, 10);
    const char *end = text_.data + marker.end, *flags = end;
    while (flags > at && flags[-1] != '"') --flags;
    if (flags > at) {
      auto has_flag = [&](char flag) { return memchr(flags, flag, end - flags); };
      if (has_flag('1') || !file) file = files.add({file, line});
      else if (has_flag('2') && files[file].includer) file = files[file].includer;
      files[file].name = at + 1, files[file].length = flags - at - 1, files[file].is_system = has_flag('3');
    }
    line = number - 1;
    offset = marker.end;
  }

 private:
  const Text& text_;
};

class Output {
 public:
  // One that is anonymous does not say where the user's files are, so that it is the same for any source.
  explicit Output(const char* path, bool is_anonymous = false)
      : stream_(fopen(path, "w")), is_anonymous_(is_anonymous) {
    if (!stream_) refuse("its output cannot be written");
    if (is_anonymous) write("# 1 \"opkiln_support.cpp\"\n"), starts_line_ = true;
  }

  // Makes what is written next seem to stand where the cursor is.
  void seek(const Cursor& cursor, bool is_library) {
    const Cursor::File& file = cursor.files[cursor.file];
    bool is_system = file.is_system || is_library;
    if (is_anonymous_ && !is_library) return write(" ");
    if (cursor.file != file_ && !is_anonymous_) enter(cursor, cursor.file);
    bool is_near = cursor.line >= line_ && cursor.line < line_ + 8;
    if (!is_near || file.name != name_ || is_system != is_system_) mark(cursor.line, file, "", is_system);
    while (line_ < cursor.line) end_line();
  }

  void write(const char* text, Index length, Index lines = 0) {
    fwrite_unlocked(text, 1, length, stream_);
    line_ += lines;
    starts_line_ &= !length;
  }
  void write(const char* text) { write(text, strlen(text)); }

  void write_directive(const Cursor& cursor, const char* text, Index length) {
    if (!starts_line_) end_line();
    if (!is_anonymous_) seek(cursor, false);
    write(text, length);
    end_line();
  }

  void close(const Cursor& cursor) {
    if (file_) enter(cursor, 1);
    end_line();
    if (ferror(stream_) || fclose(stream_)) refuse("its output cannot be written");
  }

 private:
  void end_line() { write("\n", 1, 1), starts_line_ = true; }

  void mark(Index line, const Cursor::File& file, const char* flag, bool is_system) {
    if (!starts_line_) end_line();
    fprintf(stream_, "# %u %.*s%s%s\n", line, file.length, file.name, flag, is_system ? " 3" : "");
    line_ = line, name_ = file.name, is_system_ = is_system;
  }

  // A file has a higher number than its includer.
  void enter(const Cursor& cursor, Index target) {
    while (file_ > target || (file_ && !includes(cursor, file_, target))) {
      file_ = open_[--open_.size];
      fprintf(stream_, "%s# 1 %.*s 2\n", starts_line_ ? "" : "\n", names_.last().length, names_.last().name);
      --names_.size, starts_line_ = true, name_ = nullptr;
    }
    if (file_ == target) return;
    const Cursor::File& file = cursor.files[target];
    if (file.includer) {
      enter(cursor, file.includer);
      mark(file.included_at, cursor.files[file_], "", cursor.files[file_].is_system);
      open_.add(file_), names_.add(cursor.files[file_]);
    }
    mark(1, file, file.includer ? " 1" : "", file.is_system);
    file_ = target;
  }

  static bool includes(const Cursor& cursor, Index outer, Index inner) {
    while (inner > outer) inner = cursor.files[inner].includer;
    return inner == outer;
  }

  FILE* stream_;
  bool is_anonymous_;
  Index file_ = 0, line_ = 0;
  Vector<Index> open_;
  Vector<Cursor::File> names_;
  const char* name_ = nullptr;
  bool is_system_ = false, starts_line_ = true;
};

// The files into which a text is divided. Any but `head` may be null.
struct Parts {
  Output* head;
  Index head_end, end;  // Tokens.
  Output *rest, *tail, *macros;
  Index tail_line;  // In the source itself.
};

class Writer {
 public:
  // The functions of `exported` get an attribute that makes the compiler emit them.
  Writer(const Text& text, const Outline& outline, const Slice& slice, Parts parts, const Vector<Index>& exported = {})
      : text_(text),
        all_(outline.declarations),
        blocks_(outline.blocks),
        slice_(slice),
        parts_(parts),
        exported_(exported),
        cursor_(text),
        output_(parts.head) {}

  void write() {
    pass_directives(0, true);
    cursor_.move_to(cursor_.offset + 1);
    output_->seek(cursor_, !exported_.size);
    // nvcc silently drops the GPU's call to a host function, which would hide the trap.
    output_->write(slice_.for_device || slice_.for_host ? "extern \"C\" __attribute__((host, device, noreturn))"
                                                        : "extern \"C\" __attribute__((noreturn))");
    output_->write(" void " TRAP "();");
    const Outline::Block* block = blocks_.begin();
    for (Index index = 1; index < all_.size && all_[index].begin < parts_.end;)
      if (block == blocks_.end() || block->begin > all_[index].begin) index = write_declaration(index);
      else if (!is_empty(*block)) ++block;
      else {
        copy_to(block->begin);
        skip_to(block->end);
        for (index = block->following; block != blocks_.end() && block->begin < next_token_;) ++block;
      }
    copy_to(parts_.end);
    if (!exported_.size) pass_directives(parts_.end, true);
    for (Output* each : {parts_.head, parts_.rest, parts_.tail, parts_.macros})
      if (each) each->close(cursor_);
  }

 private:
  bool is_empty(const Outline::Block& block) const {
    Index index = block.first;
    while (index < block.following && !slice_.levels[index]) index = all_[index].following;
    return block.end && index >= block.following;
  }

  // Returns the next declaration to write.
  Index write_declaration(Index index) {
    const Declaration& each = all_[index];
    Form form = slice_.form(index);
    if (form == Form::GONE || (form == Form::ELSEWHERE && each.qualifier)) {
      copy_to(each.begin);
      skip_to(each.end);
      return each.following;
    }
    if (next_exported_ < exported_.size && exported_[next_exported_] == index) {
      add_attribute(each, "__attribute__((used)) ");
      ++next_exported_;
    }
    if (form == Form::WHOLE) return index + 1;
    // A virtual function that is not inline could become the one whose object holds the class's table.
    bool may_be_virtual =
        each.is_virtual || each.is_operator || words[each.word].is_virtual || text_[each.name - 1] == '~';
    if (form == Form::TAGGED) add_attribute(each, "__attribute__((abi_tag(\"" TRAP "\"))) ");
    if (form == Form::TAGGED && may_be_virtual && !each.is_inline) output_->write("inline ");
    copy_to(form == Form::TAGGED && each.initializer ? each.initializer : each.body);
    output_->write(form == Form::TRAPPED ? " { ::" TRAP "(); }" : ";");
    skip_to(each.end);
    return index + 1;
  }

  void add_attribute(const Declaration& each, const char* attribute) {
    Index at = each.head;
    while (text_[at] == '[') at = text_.after(at);
    if (text_[at] == EXTERN && text_[at + 1] == LITERAL) at += 2;
    copy_to(at);
    start_at(at);
    output_->write(attribute);
  }

  void start_at(Index token) {
    if (token == parts_.head_end && parts_.rest) output_ = parts_.rest;
    pass_directives(token, true);
    Index start = text_.tokens[token].start, indented = start;
    while (indented > cursor_.offset && text_.data[indented - 1] == ' ') --indented;
    cursor_.move_to(start);
    choose_output();
    output_->seek(cursor_, !text_.tokens[token].is_own);
    output_->write(text_.data + indented, start - indented);
  }

  void copy_to(Index end) {
    while (next_token_ < end) {
      start_at(next_token_);
      Index stop = end, line = cursor_.line, from = cursor_.offset;
      if (next_directive_ < text_.directives.size && text_.directives[next_directive_].next_token < stop)
        stop = text_.directives[next_directive_].next_token;
      if (next_token_ < parts_.head_end && parts_.head_end < stop) stop = parts_.head_end;
      if (parts_.tail && output_ != parts_.tail && cursor_.file == 1) stop = next_token_ + 1;
      cursor_.move_to(text_.tokens[stop - 1].start + text_.tokens[stop - 1].length);
      output_->write(text_.data + from, cursor_.offset - from, cursor_.line - line);
      next_token_ = stop;
    }
  }

  void skip_to(Index end) {
    pass_directives(end - 1, false);
    cursor_.move_to(text_.tokens[end - 1].start + text_.tokens[end - 1].length);
    next_token_ = end;
  }

  void choose_output() {
    bool is_source = cursor_.file == 1 && cursor_.files[1].name[1] != '<';
    if (parts_.tail && is_source && cursor_.line >= parts_.tail_line) output_ = parts_.tail;
  }

  // Handles the directives before a token. `is_kept` says whether the code that they belong to is.
  void pass_directives(Index token, bool is_kept) {
    for (; next_directive_ < text_.directives.size; ++next_directive_) {
      const Directive& each = text_.directives[next_directive_];
      if (each.next_token > token && next_directive_) break;
      cursor_.move_to(each.start);
      if (each.kind == Directive::MARKER) {
        cursor_.follow(each);
        continue;
      }
      choose_output();
      Output* output = each.kind == Directive::ATTACHED && !is_kept ? nullptr : output_;
      bool is_built_in = starts_with(cursor_.files[cursor_.file].name, "\"<built-in>");
      if (each.kind == Directive::MACRO) output = output_ == parts_.tail || is_built_in ? nullptr : parts_.macros;
      if (output) output->write_directive(cursor_, text_.data + each.start, each.end - each.start);
    }
  }

  const Text& text_;
  const Vector<Declaration>& all_;
  const Vector<Outline::Block>& blocks_;
  const Slice& slice_;
  Parts parts_;
  Vector<Index> exported_;
  Cursor cursor_;
  Output* output_;
  Index next_token_ = 1, next_directive_ = 0, next_exported_ = 0;
};
