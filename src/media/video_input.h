// What probing and decoding a video share.
#pragma once

// Real containers only: a playlist can name other files, and a bare stream has no times.
#define VIDEO_DEMUXERS "mov,matroska,avi,flv,ogg,asf,mpeg,mpegts,ivf,gif,apng"
// The first video stream that is not a cover picture.
#define VIDEO_STREAM "V:0"
