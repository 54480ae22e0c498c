# amp-migrate uses all cores itself, and a fix may span files, so both hooks run as one process.
- id: inplace-view-ops
  name: in-place writes to tensor views
  description: Report in-place writes to the pieces of split, chunk and unbind, which autograd forbids.
  entry: amp-migrate check --select VIEW
  language: python
  types_or: [python, jupyter]
  require_serial: true

- id: amp-migrate
  name: amp-migrate
  description: Migrate apex.amp to torch.amp, and fix in-place writes to views.
  entry: amp-migrate
  language: python
  types_or: [python, jupyter]
  require_serial: true
