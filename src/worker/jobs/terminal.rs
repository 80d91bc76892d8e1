//! Turns a program's bytes into the text that a terminal would leave on its screen.
//!
//! Each line is played by itself. Programs that paint the whole screen are not emulated.

use vte::{Params, Parser, Perform};

/// Columns that a cursor movement can reach, so that a few bytes cannot make a huge line.
const MAX_COLUMN: usize = 500;

/// A terminal turns every LF into CRLF, which `tty` undoes. From a pipe, CRLF is data and stays.
pub fn render(bytes: &[u8], tty: bool) -> String {
    let is_plain = |bytes: &[u8]| bytes.iter().all(|&byte| byte >= 0x20 || byte == b'\n' || byte == b'\t');
    if is_plain(bytes) {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let mut text = String::with_capacity(bytes.len());
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        let mut screen = Line { cells: Vec::new(), column: 0, padding: line.len(), tty };
        Parser::new().advance(&mut screen, String::from_utf8_lossy(line).as_bytes());
        text.extend(screen.cells);
        if line.ends_with(b"\n") {
            text.push_str(if !tty && line.ends_with(b"\r\n") { "\r\n" } else { "\n" });
        }
    }
    text
}

/// The length of `bytes` without a character, escape sequence or CRLF that is cut short at the end.
pub fn whole(bytes: &[u8]) -> usize {
    let recent = bytes.len().saturating_sub(64);
    let (_, end) = bytes.split_at(recent);
    if let Some(escape) = end.iter().rposition(|&byte| byte == 0x1b) {
        let open = match end.split_at(escape + 1).1 {
            [] => true,
            [b'[', rest @ ..] => rest.iter().all(|byte| (0x20..0x40).contains(byte)),
            _ => false,
        };
        if open {
            return recent + escape;
        }
    }
    let last = end.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    let unfinished = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if unfinished { last.len() } else { usize::from(end.ends_with(b"\r")) }
}

struct Line {
    cells: Vec<char>,
    column: usize,
    /// Blanks that cursor movements may still add: the text is never much longer than its bytes.
    padding: usize,
    tty: bool,
}

impl Perform for Line {
    fn print(&mut self, c: char) {
        let blanks = self.column.saturating_sub(self.cells.len()).min(self.padding);
        self.padding -= blanks;
        self.cells.extend(std::iter::repeat_n(' ', blanks));
        self.column = self.column.min(self.cells.len());
        match self.cells.get_mut(self.column) {
            Some(cell) => *cell = c,
            None => self.cells.push(c),
        }
        self.column += 1;
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\r' => self.column = 0,
            0x08 => self.column = self.column.saturating_sub(1),
            b'\t' => self.print('\t'),
            b'\n' | 0x07 => {}
            // From a pipe these are data, such as the NULs of `find -print0`. Show their symbols.
            0..0x20 if !self.tty => self.print(char::from_u32(0x2400 + u32::from(byte)).unwrap_or('?')),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &Params, _: &[u8], _: bool, action: char) {
        let first = usize::from(params.iter().flatten().next().copied().unwrap_or(0));
        let count = first.clamp(1, MAX_COLUMN);
        let here = self.column.min(self.cells.len());
        match (action, first) {
            ('K' | 'J', 0) => self.cells.truncate(here),
            ('K', 1) => self.cells.iter_mut().take(here + 1).for_each(|cell| *cell = ' '),
            ('K', _) => self.cells.clear(),
            ('P', _) => {
                self.cells.drain(here..(here + count).min(self.cells.len()));
            }
            ('G', _) => self.column = count - 1,
            ('C', _) => self.column += count,
            ('D', _) => self.column = self.column.saturating_sub(count),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_left_as_a_terminal_would_leave_it() {
        for (bytes, tty, text) in [
            (&b"\x1b[1;31mred\x1b[0m\n"[..], false, "red\n"),
            (b"10%\r50%\r100%\n", false, "100%\n"),
            (b"downloading\r\x1b[Kdone\n", false, "done\n"),
            (b"long line\rshort\r\n", true, "shortline\n"),
            (b"a\r\nb\r\n", false, "a\r\nb\r\n"),
            (b"ab\x08c\x1b]0;title\x07", true, "ac"),
            (b"a\0b\xff\n", false, "a\u{2400}b\u{fffd}\n"),
            (b"\x1b]never closed\nnext\n", false, "\nnext\n"),
        ] {
            assert_eq!(render(bytes, tty), text);
        }
        assert!(render(&b"\x1b[999Cx".repeat(100), true).len() <= 800);
    }

    #[test]
    fn unfinished_sequences_are_held_back() {
        for (bytes, length) in
            [(&b"ab\xe6\x97"[..], 2), (b"ab\x1b[31", 2), (b"ab\x1b[31m", 7), (b"ab\xff", 3), (b"ab\r", 2)]
        {
            assert_eq!(whole(bytes), length);
        }
    }
}
