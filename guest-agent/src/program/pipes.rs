//! A program's standard streams. A full window stops the reading, so the program waits and nothing is lost.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use anyhow::Result;
use flashpan_protocol::{CHUNK, Frame, Stream, User};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};

use rustix::io::Errno;
use rustix::pipe::PipeFlags;
use rustix::process::Uid;
use rustix::thread::set_thread_res_uid;

use crate::guest::Guest;
use crate::link::Link;
use crate::upload;

const TAIL: usize = 16 << 10;

#[derive(Debug)]
pub struct Pipes {
    input: Option<OwnedFd>,
    queued: VecDeque<Chunk>,
    input_ended: bool,
    outputs: Vec<(Stream, OwnedFd)>,
    stderr_tail: Vec<u8>,
}

#[derive(Debug)]
struct Chunk {
    bytes: Vec<u8>,
    written: usize,
}

impl Pipes {
    /// Also returns the program's ends: its standard input, output and error.
    pub fn new(guest: &Guest) -> Result<(Pipes, [OwnedFd; 3])> {
        let user = guest.user();
        let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe(user)?, pipe(user)?, pipe(user)?);
        for ours in [&input, &output, &errors] {
            rustix::io::ioctl_fionbio(ours, true)?;
        }
        let pipes = Pipes {
            input: Some(input),
            queued: VecDeque::new(),
            input_ended: false,
            outputs: vec![(Stream::Main, output), (Stream::Stderr, errors)],
            stderr_tail: Vec::new(),
        };
        Ok((pipes, [stdin, stdout, stderr]))
    }

    pub fn interest(&self, has_room: bool) -> impl Iterator<Item = PollFd<'_>> {
        let input = self.input.iter().filter(move |_| has_room && !self.queued.is_empty());
        let outputs = self.outputs.iter().filter(move |_| has_room);
        input
            .map(|pipe| PollFd::new(pipe, PollFlags::OUT))
            .chain(outputs.map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)))
    }

    pub fn feed(&mut self, bytes: Vec<u8>) {
        if self.input.is_some() {
            self.queued.push_back(Chunk { bytes, written: 0 });
        }
    }

    pub fn end_input(&mut self) {
        self.input_ended = true;
    }

    /// Returns whether the outputs are at their end. With `finished`, an empty pipe counts as ended: its
    /// other end may linger in a socket's queue, though no process is left to write.
    pub fn pump(&mut self, link: &mut Link, channel: u32, finished: bool) -> Result<bool> {
        self.write_input(link, channel)?;
        loop {
            let mut index = 0;
            while index < self.outputs.len() && link.has_room(channel) {
                let (stream, pipe) = &self.outputs[index];
                let mut bytes = Vec::with_capacity(CHUNK);
                match rustix::io::read(pipe, spare_capacity(&mut bytes)) {
                    Err(Errno::AGAIN) if !finished => index += 1,
                    Ok(0) | Err(Errno::AGAIN) => drop(self.outputs.remove(index)),
                    Ok(_) => {
                        if *stream == Stream::Stderr {
                            self.stderr_tail.extend_from_slice(&bytes);
                            self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(TAIL));
                        }
                        link.send(channel, &Frame::Data(*stream, bytes));
                        index += 1;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            if !finished || self.outputs.is_empty() || !link.has_room(channel) {
                // Taking turns keeps one flooded stream from starving the other.
                self.outputs.reverse();
                return Ok(self.outputs.is_empty());
            }
        }
    }

    fn write_input(&mut self, link: &mut Link, channel: u32) -> Result<()> {
        while let (Some(pipe), Some(chunk)) = (&self.input, self.queued.front_mut()) {
            match rustix::io::write(pipe, &chunk.bytes[chunk.written..]) {
                Ok(written) => chunk.written += written,
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::PIPE) => self.input = None,
                Err(error) => return Err(error.into()),
            }
            if chunk.written == chunk.bytes.len() {
                link.acknowledge(channel, chunk.written);
                self.queued.pop_front();
            }
        }
        if self.input_ended {
            self.input = None;
        }
        Ok(())
    }

    /// Whether some process could still write output.
    pub fn have_writers(&self) -> Result<bool> {
        let mut outputs: Vec<_> =
            self.outputs.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)).collect();
        rustix::event::poll(&mut outputs, Some(&Default::default()))?;
        Ok(outputs.iter().any(|pipe| !pipe.revents().contains(PollFlags::HUP)))
    }

    /// Whether standard error has this lower-case `text` near its end.
    pub fn complained_of(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.stderr_tail).to_ascii_lowercase().contains(text)
    }
}

/// Only a pipe's owner can open it again as `/dev/stdin` or `/dev/stdout`.
pub fn pipe(user: Option<User>) -> Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    match upload::give(user, &reader) {
        // In gVisor a pipe cannot change hands, so it is made under the program's uid.
        Err(Errno::PERM) => {
            set_thread_res_uid(None, user.map(|user| Uid::from_raw(user.uid)), None)?;
            let ends = rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
            set_thread_res_uid(None, Uid::ROOT, None)?;
            Ok(ends?)
        }
        handed => Ok(handed.map(|()| (reader, writer))?),
    }
}
