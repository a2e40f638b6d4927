// The tensors that the tower takes for one piece.
#pragma once

#include "abi.h"
#include "vision/media.h"

// `frames` are as many as the tower takes at once, each of the piece's size. The caller frees the
// data of each of the tensors, which start as zeros. False if memory ran out.
bool make_tower_inputs(const Vision *vision, const Medium *medium, const Raster *frames,
                       aot_tensor *tensors);
