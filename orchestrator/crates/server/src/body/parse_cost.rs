//! Estimating the memory that JSON takes once it is parsed. A body of tiny values takes many times its own size.

/// A value takes a place in a vector that may be half empty, and often an allocation.
const VALUE_BYTES: usize = 64;
/// A map allocates a whole node for its first entry.
const OBJECT_BYTES: usize = 640;

/// A `ParseCost` adds up the values in JSON text, which may arrive in pieces.
#[derive(Debug, Default)]
pub struct ParseCost {
    bytes: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl ParseCost {
    /// Counts the next piece of the text.
    pub fn add(&mut self, text: &[u8]) {
        for &byte in text {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => self.is_escaped = byte == b'\\',
                b'{' => self.bytes += OBJECT_BYTES,
                b'[' => self.bytes += 2 * VALUE_BYTES,
                b',' | b':' => self.bytes += VALUE_BYTES,
                _ => {}
            }
        }
    }

    /// Returns about how much the values take, beside the text of their strings.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_outside_strings_counts_however_the_text_is_split() {
        let text = br#"{"a,\"{[":["\\",0]}"#;
        for step in 1..=text.len() {
            let mut cost = ParseCost::default();
            text.chunks(step).for_each(|piece| cost.add(piece));
            assert_eq!(cost.bytes(), OBJECT_BYTES + 4 * VALUE_BYTES, "in pieces of {step}");
        }
    }
}
