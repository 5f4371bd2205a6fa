//! A cursor over the text form: words, quoted strings and punctuation, one statement to a line.

use crate::{EntityRef, Error, ErrorKind, Location, Result};
use std::str::FromStr;

/// The greatest number that an entity may have. Tables are as long as their greatest number.
const MAX_ENTITY: usize = 1 << 20;

pub(crate) struct Cursor<'a> {
    lines: std::str::Lines<'a>,
    number: u32,
    line: &'a str,
    /// What is left of the line, without leading space.
    rest: &'a str,
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_+-.".contains(c)
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut cursor =
            Cursor { lines: text.trim_start_matches('\u{feff}').lines(), number: 0, line: "", rest: "" };
        cursor.skip_blank_lines();
        cursor
    }

    fn advance(&mut self, bytes: usize) {
        let rest = self.rest[bytes..].trim_start();
        self.rest = if rest.starts_with("//") { "" } else { rest };
    }

    fn skip_blank_lines(&mut self) {
        while self.rest.is_empty() {
            let Some(line) = self.lines.next() else { return };
            (self.number, self.line, self.rest) = (self.number.saturating_add(1), line, line);
            self.advance(0);
        }
    }

    pub fn end_line(&mut self) -> Result<()> {
        if !self.at_line_end() {
            return Err(self.expected("the end of the line"));
        }
        self.skip_blank_lines();
        Ok(())
    }

    pub fn at_line_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn location(&self) -> Location {
        let column = self.line.chars().count() - self.rest.chars().count();
        Location { file: "<ir>".into(), line: self.number, column: column as u32, text: self.line.into() }
    }

    pub fn error(&self, cause: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidIr, cause).at(&self.location())
    }

    pub fn expected(&self, what: &str) -> Error {
        match self.peek() {
            "" => self.error(format!("expected {what}, but the line ends")),
            found => self.error(format!("expected {what}, not `{found}`")),
        }
    }

    /// The next word, or else the next character.
    pub fn peek(&self) -> &'a str {
        let word = self.rest.find(|c| !is_word(c)).unwrap_or(self.rest.len());
        &self.rest[..word.max(self.rest.chars().next().map_or(0, char::len_utf8))]
    }

    /// Takes the next token if `read` makes something of it.
    pub fn try_read<T>(&mut self, read: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        let token = self.peek();
        read(token).inspect(|_| self.advance(token.len()))
    }

    pub fn read<T>(&mut self, what: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        self.try_read(read).ok_or_else(|| self.expected(what))
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.try_read(|next| (next == token).then_some(())).is_some()
    }

    pub fn expect(&mut self, token: &str) -> Result<&mut Self> {
        if self.eat(token) { Ok(self) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn integer<T: FromStr>(&mut self) -> Result<T> {
        self.read("an integer in range", |token| token.parse().ok())
    }

    pub fn try_entity<E: EntityRef>(&mut self, prefix: &str) -> Option<E> {
        self.try_read(|token| {
            token.strip_prefix(prefix)?.parse().ok().filter(|&n| n <= MAX_ENTITY).map(E::new)
        })
    }

    pub fn entity<E: EntityRef>(&mut self, prefix: &str) -> Result<E> {
        self.try_entity(prefix).ok_or_else(|| self.expected(&format!("a name such as {prefix}0")))
    }

    /// A string as Rust's `{:?}` writes it.
    pub fn string(&mut self) -> Result<String> {
        let mut chars = self.rest.strip_prefix('"').ok_or_else(|| self.expected("a quoted string"))?.chars();
        let mut text = String::new();
        loop {
            match chars.next().ok_or_else(|| self.error("a string is not closed"))? {
                '"' => break,
                '\\' => text.push(escape(&mut chars).ok_or_else(|| self.error("a string has a bad escape"))?),
                c => text.push(c),
            }
        }
        self.advance(self.rest.len() - chars.as_str().len());
        Ok(text)
    }

    /// One or more items with commas between.
    pub fn several<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `[a, b, ...]`, which may be empty.
    pub fn bracketed<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect("[")?;
        let items = if self.peek() == "]" { Vec::new() } else { self.several(item)? };
        self.expect("]")?;
        Ok(items)
    }

    /// `word item`, if `word` comes next.
    pub fn clause<T>(&mut self, word: &str, item: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.eat(word).then(|| item(self)).transpose()
    }
}

fn escape(chars: &mut std::str::Chars) -> Option<char> {
    match chars.next()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '0' => Some('\0'),
        c @ ('\\' | '"' | '\'') => Some(c),
        'u' => {
            let (digits, rest) = chars.as_str().strip_prefix('{')?.split_once('}')?;
            *chars = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)
        }
        _ => None,
    }
}
