//! Reading objects from JSON Lines or a JSON array, one at a time, each with its line.

use std::io::{self, BufRead, BufReader, Read};

use flashpan_types::policy::InvalidRequest;

use super::json::{Nesting, Row, complaint};

pub const MAX_ROW: usize = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Start,
    Lines,
    /// Inside an array. Whether a comma must come before the next row.
    Array(bool),
    End,
}

#[derive(Debug)]
pub struct Rows<R> {
    input: BufReader<R>,
    place: Place,
    reached: u64,
    /// Where the last row began, or where the fault is.
    pub line: u64,
}

fn bad(message: impl Into<String>) -> InvalidRequest {
    InvalidRequest::new("invalid_json", message)
}

fn unreadable(error: io::Error) -> InvalidRequest {
    InvalidRequest::new("invalid_body", format!("the rest cannot be read: {error}"))
}

impl<R: Read> Rows<R> {
    pub fn new(input: R) -> Rows<R> {
        Rows { input: BufReader::with_capacity(128 << 10, input), place: Place::Start, reached: 1, line: 1 }
    }

    /// The next byte that is not white space, left unread.
    fn peek(&mut self) -> Result<Option<u8>, InvalidRequest> {
        loop {
            self.line = self.reached;
            match self.input.fill_buf().map_err(unreadable)?.first().copied() {
                Some(b'\n') => self.reached += 1,
                Some(b' ' | b'\t' | b'\r') => {}
                // Files that were joined have a byte-order mark each.
                Some(0xef) => {
                    let mut mark = [0; 3];
                    if self.input.read_exact(&mut mark).is_ok() && mark == *b"\xef\xbb\xbf" {
                        continue;
                    }
                    return Ok(Some(0xef));
                }
                other => return Ok(other),
            }
            self.input.consume(1);
        }
    }

    pub fn read(&mut self) -> Result<Option<Row>, InvalidRequest> {
        loop {
            self.place = match (self.place, self.peek()?) {
                (Place::Array(_), None) => return Err(bad("the array has no end; is the file cut short?")),
                (_, None) => return Ok(None),
                (Place::Start, Some(b'[')) | (Place::Array(true), Some(b',')) => Place::Array(false),
                (Place::Array(_), Some(b']')) => Place::End,
                (Place::Start | Place::Lines | Place::Array(false), Some(b'{')) => {
                    return self.object().map(Some);
                }
                (Place::Start, Some(0xff | 0xfe | 0)) => {
                    return Err(bad("it is not UTF-8; save it in that encoding"));
                }
                (Place::Start, Some(b'P')) => {
                    return Err(bad("it is not JSON; if it is Parquet or a zip, export it as JSON Lines"));
                }
                (Place::Array(true), _) => {
                    return Err(bad("a comma or the array's end must follow each row"));
                }
                (Place::End, _) => {
                    return Err(bad(
                        "there is more after the array's end; join the arrays, or use JSON Lines",
                    ));
                }
                _ => return Err(bad("a row must be a JSON object, such as {\"task_id\": …}")),
            };
            self.input.consume(1);
        }
    }

    fn object(&mut self) -> Result<Row, InvalidRequest> {
        let is_array = matches!(self.place, Place::Array(_));
        self.place = if is_array { Place::Array(true) } else { Place::Lines };
        let (mut bytes, mut nesting, mut is_spread) = (Vec::new(), Nesting::default(), is_array);
        let mut is_over = false;
        while !is_over {
            let buffer = self.input.fill_buf().map_err(unreadable)?;
            let (before, mut taken) = (bytes.len(), 0);
            is_over = buffer.is_empty();
            for &byte in buffer {
                if byte == b'\n' {
                    // A row that is cut short must not swallow the lines after it.
                    is_spread = is_spread || [&bytes[..], &buffer[..taken]].concat().trim_ascii() == b"{";
                    is_over = nesting.in_string || !is_spread;
                    self.reached += 1;
                }
                nesting.step(byte);
                taken += 1;
                is_over |= nesting.depth == 0;
                if is_over {
                    break;
                }
            }
            if before + taken > MAX_ROW {
                return Err(bad(format!(
                    "the row exceeds the limit of {} MiB; make it smaller",
                    MAX_ROW >> 20
                )));
            }
            bytes.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
        }
        let text = str::from_utf8(&bytes).map_err(|_| bad("it is not UTF-8; save it in that encoding"))?;
        Row::parse(text.trim_end()).map_err(|error| {
            self.line += error.line().saturating_sub(1) as u64;
            bad(format!(
                "it is not valid JSON: {} at column {}; mend or remove it",
                complaint(&error),
                error.column()
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(u64, String)>, (u64, String)> {
        let (mut rows, mut found) = (Rows::new(text.as_bytes()), Vec::new());
        while let Some(row) = rows.read().map_err(|error| (rows.line, error.message))? {
            found.push((rows.line, row.to_string()));
        }
        Ok(found)
    }

    #[test]
    fn every_layout_gives_the_same_rows() {
        for (text, lines) in [
            ("{\"a\": [1,2]}\n{\"b\": \"}\"}", [1, 2]),
            ("\u{feff}\r\n{\"a\": [1,2]}\r\n\r\n\u{feff}{\"b\": \"}\"}\r\n", [2, 4]),
            ("[{\"a\": [1,2]},{\"b\": \"}\"}]", [1, 1]),
            ("[\n {\"a\": [\n  1,\n  2\n ]},\n {\"b\": \"}\"}\n]\n", [2, 6]),
            ("{\r\n \"a\": [1,2]\r\n}\n{\"b\": \"}\"}", [1, 4]),
        ] {
            let rows = [r#"{"a": [1,2]}"#.to_owned(), r#"{"b": "}"}"#.into()];
            assert_eq!(read(text).unwrap(), lines.into_iter().zip(rows).collect::<Vec<_>>(), "{text:?}");
        }
    }

    #[test]
    fn a_fault_is_placed_on_its_own_line() {
        for (text, line) in [
            ("{}\n{\"a\": 1\n{}\n", 2),
            ("{}\n\n{\"a\": \"cut\n{}", 3),
            ("{}\n7\n", 2),
            ("[\n{\n\"a\": oops\n}]", 3),
            ("[{},\n{}", 2),
            ("[{}]\n[{}]", 2),
        ] {
            assert_eq!(read(text).unwrap_err().0, line, "{text:?}");
        }
    }
}
